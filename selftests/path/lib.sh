# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# What the tests of the path service share. ulp/asker.h describes their ULP.

# shellcheck source=selftests/lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
# shellcheck source=selftests/lib-net.sh
. "$SELFTESTS/lib-net.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"

asker=/sys/kernel/debug/ferry_asker
# The namespace in which the ULP asks.
netns=
declare -A netns_holders=()
from_cache=1 from_resolver=2 from_sa=3 from_neighbour=4 from_route=5
gids=()
for ca in {0..14}; do printf -v "gids[ca]" 'fe80::200:0:0:%x01' $((ca + 1)); done
nobody=fe80::200:0:dead:0

# ferry_up [PARAMETER...]: loads Ferry and the ULP. A slow guest must not cause
# retries, since tests count requests.
ferry_up() {
	load_module rdma_ferry "$@" && load_module ferry_asker && ferry set sa_timeout_ms 60000 &&
		await sa_has_met_all
}

ferry_down() { remove_module ferry_asker && remove_module rdma_ferry; }

# Each active InfiniBand port has subscribed, and knows whether QoS is on.
sa_has_met_all() {
	local ports

	ports=$(ferry port list) && ! grep 'infiniband active' <<<"$ports" | grep -qv 'notices active qos o[nf]*$'
}

# tell VERB [KEY=VALUE...]: leaves the ULP's output in $said. It starts no process,
# which is what a slow guest is slowest at.
tell() {
	echo "$*${netns:+ net=${netns_holders[$netns]}}" >$asker/command || return
	IFS= read -r -d '' said <$asker/output
	said=${said%$'\n'}
}

# hold_netns NETNS: lets $netns name it.
hold_netns() {
	local fd

	exec {fd}<"/run/netns/$1" && netns_holders[$1]=$fd && defer release_netns "$1"
}

release_netns() {
	local fd=${netns_holders[$1]:-}

	unset "netns_holders[$1]"
	[ -z "$fd" ] || exec {fd}<&-
}

# says TEXT VERB [KEY=VALUE...]
says() { tell "${@:2}" && equal "$said" "$1"; }

# has TEXT FIELD=VALUE...
has() {
	local pair

	for pair in "${@:2}"; do
		[[ " $1 " = *" $pair "* ]] || ! echo "there is no $pair in: $1" >&2 || return
	done
}

# path FROM TO [KEY=VALUE...]: asks between two adapters.
path() { tell ask "dev=softib$1" "to=${gids[$2]}" "${@:3}"; }

# finds "FIELD=VALUE..." FROM TO [KEY=VALUE...]
finds() {
	# shellcheck disable=SC2086 # The fields are words.
	path "${@:2}" && has "$said" $1
}

# fails ERRNO FROM TO [KEY=VALUE...]
fails() { path "${@:2}" && equal "$said" "-$1"; }

cached() { finds "source=$from_cache" "$@" via=lookup; }
uncached() { fails EAGAIN "$@" via=lookup; }

# costs REQUESTS COMMAND...: that many requests for paths reach the SA meanwhile.
costs() {
	local before

	before=$(sa_count '*') && "${@:2}" && equal "requests=$(($(sa_count '*') - before))" "requests=$1"
}

# counter NAME
counter() { [[ $'\n'$(ferry stats) =~ $'\n'$1\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

# counter_is NAME OPERATOR NUMBER
counter_is() {
	local value

	value=$(counter "$1") && echo "$1 is $value" && test "$value" "$2" "$3"
}

# setting NAME VALUE: until the scenario ends.
setting() { defer ferry set "$1" "$(ferry get "$1")" && ferry set "$1" "$2"; }

logged() { grep -qE -- "$1" $asker/log || ! cat $asker/log; }
logged_times() { prints "$1" grep -cE -- "$2" $asker/log; }

# latest FIELD=VALUE...: in the last line of the log.
latest() {
	local log

	log=$(<$asker/log) && has "${log##*$'\n'}" "$@"
}

port_shows() { matches "$(ferry port list --dev "$1")" "$2"; }

paused() { sm_pause "$1" && defer sm_resume "$1"; }

forget_paths() { ferry path flush; }

start_afresh() {
	[ ! -d "$softib_controls" ] || softib_faults_clear
	tell stop count=8 && tell clear && forget_paths
}

# scenario TITLE FUNCTION: with an empty cache. What it defers is undone after it.
scenario() { must start_afresh && check "$1" scoped "${@:2}"; }
