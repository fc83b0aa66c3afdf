# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Lanes and the traffic on them, in one guest or two. Source this after msg/lib.sh.

# The sizes of the bulk data in a load, in turn.
load_bulk=0,5000,0

# ferry_at NODE ARGUMENT...
ferry_at() { in_netns "${netns[$1]}" ferry "${@:2}"; }

# lanes NODE [FIELD=PATTERN...]: sets `lanes` to its rows in `ferry lane list` that
# match. A field is a heading, in lower case.
lanes() {
	local listing line filter

	lanes=()
	listing=$(rows ferry_at "$1" lane list) || return
	while read -r line; do
		line=" $line "
		for filter in "node=$1" "${@:2}"; do
			[[ $line = *\ ${filter/=/ }\ * ]] || continue 2
		done
		lanes+=("$line")
	done <<<"$listing"
}

# lanes_are COUNT NODE [FIELD=PATTERN...]
lanes_are() {
	lanes "${@:2}" || return
	[ ${#lanes[@]} = "$1" ] || ! { echo "not $1 lanes: ${*:2}" && ferry_at "$2" lane list --all; } >&2
}

# lanes_up COUNT: at both ends.
lanes_up() { await lanes_are "$1" "$a" state=up && await lanes_are "$1" "$b" state=up; }

# lane_field INDEX FIELD: sets REPLY, from `lanes`.
lane_field() { [[ ${lanes[$1]} =~ \ $2\ ([^ ]+) ]] && REPLY=${BASH_REMATCH[1]}; }

# spread COUNT: a sends on so many lanes.
spread() { await lanes_are "$1" "$a" 'channels=[1-9]*([0-9])'; }

# stat_of NAME: sets REPLY to that counter in a's namespace.
stat_of() { [[ $'\n'$(ferry_at "$a" stats) =~ $'\n'$1\ ([0-9]+) ]] && REPLY=${BASH_REMATCH[1]}; }

# stat_exceeds NAME VALUE
stat_exceeds() { stat_of "$1" && holds "$REPLY > $2"; }

# fails_saying REGEX COMMAND...
fails_saying() {
	local output

	! output=$("${@:2}" 2>&1) && matches "$output" "$1"
}

# The rest are steps of a scenario.

# load CHANNEL...: endless messages, requests and bulk data both ways. Each write to a
# region is read back, so one that lands late shows.
load() {
	local channel name other

	for channel; do
		other=$channel.0
		for name in "$channel" "$channel.0"; do
			region "$other" size=3000
			ulp start "$name" kind=mixed len=8-1000 "bulk=$load_bulk" reply_room=0,3000 \
				count=0 parallel=2
			ulp start "$name" from=irqs_off kind=exchange "key=$key" bulk=3000 count=0 parallel=2
			other=$channel
		done
	done
}

# flows CHANNEL...: more arrives both ways than can have been under way.
flows() {
	local channel name goal goals=()

	for channel; do
		for name in "$channel" "$channel.0"; do
			end_read "$name"
			goals+=("$name requests=$((end[requests] + 3)) succeeded=$((end[succeeded] + 5))")
		done
	done
	# shellcheck disable=SC2086
	for goal in "${goals[@]}"; do ulp_wait $goal; done
}

# settle CHANNEL...: ends the load, of which nothing may be lost.
settle() {
	local channel

	for channel; do ulp "stop $channel; stop $channel.0"; done
	for channel; do audit_whole "$channel"; done
}

# two_busy_lanes: the channels c and d, under load on a lane each.
two_busy_lanes() {
	channel c
	lanes_up 2
	channel d
	spread 2
	load c d
	flows c d
}
