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
tracing=/sys/kernel/tracing
# The namespace in which the ULP asks.
netns=
declare -A netns_holders=()
from_cache=1 from_resolver=2 from_sa=3 from_neighbour=4 from_route=5
gids=()
for ca in {0..14}; do printf -v "gids[ca]" 'fe80::200:0:0:%x01' $((ca + 1)); done
nobody=fe80::200:0:dead:0

# The two pipes of path_admin, once it runs.
admin_in='' admin_out=''

start_admin() {
	[ -z "$admin_in" ] || return 0
	coproc admin_pipes { exec path_admin; }
	defer stop_admin $!
	exec {admin_in}>&"${admin_pipes[1]}" {admin_out}<&"${admin_pipes[0]}"
}

stop_admin() {
	exec {admin_in}>&- {admin_out}<&-
	admin_in=''
	stop_process "$1"
}

# admin WORD...: a command of path_admin's. It leaves the answer in $answer.
admin() {
	echo "$*" >&"$admin_in" && read -r -u "$admin_out" answer || return
	[[ $answer != error:* ]] || ! echo "$*: $answer" >&2
}

# ferry_up [PARAMETER...]: loads Ferry and the ULP. A slow guest must not cause
# retries, since tests count requests.
ferry_up() {
	start_admin && load_module rdma_ferry "$@" && load_module ferry_asker &&
		admin set sa_timeout_ms 60000 && await sa_has_met_all
}

ferry_down() { remove_module ferry_asker && remove_module rdma_ferry; }

# Each active InfiniBand port has subscribed, and knows whether QoS is on.
sa_has_met_all() { admin unmet && equal "unmet=$answer" unmet=0; }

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
counter() { admin stat "$1" && echo "$answer"; }

# counter_is NAME OPERATOR NUMBER
counter_is() { admin stat "$1" && echo "$1 is $answer" && test "$answer" "$2" "$3"; }

# setting NAME VALUE: until the scenario ends.
setting() { admin get "$1" && defer admin set "$1" "$answer" && admin set "$1" "$2"; }

# lines_match FILE REGEX OPERATOR NUMBER: as grep -c, without the cost of a process.
lines_match() {
	local line lines count=0

	mapfile -t lines <"$1" || return
	for line in "${lines[@]}"; do [[ ! $line =~ $2 ]] || count=$((count + 1)); done
	test $count "$3" "$4" || ! printf '%s\n' "$count lines match $2 in:" "${lines[@]}" >&2
}

logged() { lines_match $asker/log "$1" -ge 1; }
logged_times() { lines_match $asker/log "$2" -eq "$1"; }

# latest FIELD=VALUE...: in the last line of the log.
latest() {
	local log

	log=$(<$asker/log) && has "${log##*$'\n'}" "$@"
}

port_shows() { matches "$(rows ferry port list --dev "$1")" "$2"; }

# subscribe: the ULP does, which makes each port ask for the traps about groups too.
subscribe() {
	local ca

	await sa_has_met_all && sa_reset && tell subscribe || return
	for ((ca = 0; ca < softib_cas; ca++)); do await softib_is $ca sa_subscribes -ge 2 || return; done
	await sa_has_met_all
}

paused() { sm_pause "$1" && defer sm_resume "$1"; }

# path_replies CONTROL VALUE: a fault in the SA's replies about paths, to adapter 1.
path_replies() { sa_fault 1 replies attribute 0x35 && sa_fault 1 replies "$@"; }

# preload DGID DLID COUNT AGE-MS: paths from adapter 1.
preload() { path_preload softib1 "${gids[1]}" "$(softib_lid 1)" "$@"; }

# trace GROUP[/EVENT]: into an empty $tracing/trace, until the scenario ends.
trace() {
	[ -d $tracing/events ] || mount -t tracefs tracefs $tracing || return
	: >$tracing/trace && trace_set "$1" 1 && defer trace_set "$1" 0
}

trace_set() { echo "$2" >"$tracing/events/$1/enable"; }

forget_paths() { admin flush; }

start_afresh() {
	[ ! -d "$softib_controls" ] || softib_faults_clear
	tell stop count=8 && tell clear && forget_paths
}

# scenario TITLE FUNCTION: with an empty cache. What it defers is undone after it.
scenario() { must start_afresh && check "$1" scoped "${@:2}"; }
