# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
# Queries to the path service. They go through ferry_asker, a ULP that runs one command for each
# line that is written to it; path/ulp/ has its source. These functions avoid starting processes,
# which is what an emulated guest is slowest at. Source this file after system.sh.
#
# Globals:
#   asker_dir    the ULP's directory in debugfs
#   asker_netns  the namespace in which the ULP asks, or empty for the initial one; see hold_netns
#   said         the output of the ULP's last command
#   answer       the reply to the last `admin` command
#   gids         by CA, the GID of each softib adapter
#   absent_gid   a GID that no port has
#   from_*       the values of a path's `source` field

asker_dir=/sys/kernel/debug/ferry_asker
asker_netns=
from_cache=1 from_sa=3 from_neighbour=4 from_route=5
gids=()
for ca in {0..14}; do printf -v "gids[ca]" 'fe80::200:0:0:%x01' $((ca + 1)); done
absent_gid=fe80::200:0:dead:0
# By namespace, a descriptor that this shell holds open.
declare -A netns_holders=()
# The pipes to and from the program path_admin, while it runs.
admin_in='' admin_out=''

#
# Settings and counters
#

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

# admin WORD...: sends a command to path_admin, a coprocess that stands in for the `ferry` command.
# path/path_admin.user.c lists the commands.
admin() {
	echo "$*" >&"$admin_in" && read -r -u "$admin_out" answer || return
	[[ $answer != error:* ]] || ! echo "$*: $answer" >&2
}

# path_counter NAME: as `counter`, through path_admin.
path_counter() { admin stat "$1" && echo "$answer"; }

# path_counter_is NAME OPERATOR NUMBER: as `counter_is`, through path_admin.
path_counter_is() { admin stat "$1" && echo "$1 is $answer" && test "$answer" "$2" "$3"; }

# set_scoped NAME VALUE: changes a setting, and defers restoring it.
set_scoped() { admin get "$1" && defer admin set "$1" "$answer" && admin set "$1" "$2"; }

# sa_clients_ready: each active InfiniBand port has subscribed to notices, and knows whether QoS is
# on.
sa_clients_ready() { admin unmet && equal "unmet=$answer" unmet=0; }

# port_shows DEVICE REGEX: the device's row in `ferry port list` matches.
port_shows() { matches "$(rows ferry port list --dev "$1")" "$2"; }

# ferry_up [PARAMETER...]: loads Ferry and the ULP. The SA's timeout becomes a minute, because the
# tests count SA requests, and a slow guest would otherwise cause retries.
ferry_up() {
	start_admin && load_module rdma_ferry "$@" && load_module ferry_asker &&
		admin set sa_timeout_ms 60000 && await sa_clients_ready
}

# ferry_down: removes the ULP and Ferry.
ferry_down() { remove_module ferry_asker && remove_module rdma_ferry; }

#
# The ULP
#

# asker VERB [KEY=VALUE...]: runs one command of the ULP, and sets $said.
asker() {
	echo "$*${asker_netns:+ net=${netns_holders[$asker_netns]}}" >$asker_dir/command || return
	IFS= read -r -d '' said <$asker_dir/output
	said=${said%$'\n'}
}

# asker_says TEXT VERB [KEY=VALUE...]: the command's output is exactly the text.
asker_says() { asker "${@:2}" && equal "$said" "$1"; }

# hold_netns NETNS: opens the namespace, so that $asker_netns may name it.
hold_netns() {
	local fd

	exec {fd}<"/run/netns/$1" && netns_holders[$1]=$fd && defer release_netns "$1"
}

# release_netns NETNS: closes the namespace again.
release_netns() {
	local fd=${netns_holders[$1]:-}

	unset "netns_holders[$1]"
	[ -z "$fd" ] || exec {fd}<&-
}

# has_fields TEXT FIELD=VALUE...: each pair is a word of the text.
has_fields() {
	local pair

	for pair in "${@:2}"; do
		[[ " $1 " = *" $pair "* ]] || ! echo "there is no $pair in: $1" >&2 || return
	done
}

# query FROM-CA TO-CA [KEY=VALUE...]: asks for the path between two adapters, and sets $said. It
# succeeds even if the answer is an error.
query() { asker ask "dev=softib$1" "to=${gids[$2]}" "${@:3}"; }

# query_finds "FIELD=VALUE..." FROM-CA TO-CA [KEY=VALUE...]: the answer is a path with those fields.
query_finds() {
	# shellcheck disable=SC2086 # The fields are words.
	query "${@:2}" && has_fields "$said" $1
}

# query_fails ERRNO FROM-CA TO-CA [KEY=VALUE...]: the answer is that error.
query_fails() { query "${@:2}" && equal "$said" "-$1"; }

# cached FROM-CA TO-CA [KEY=VALUE...], uncached ...: a lookup in the cache hits, or misses.
cached() { query_finds "source=$from_cache" "$@" via=lookup; }
uncached() { query_fails EAGAIN "$@" via=lookup; }

# lines_match FILE REGEX OPERATOR NUMBER: compares the number of lines that match, as `test` does.
lines_match() {
	local line lines count=0

	mapfile -t lines <"$1" || return
	for line in "${lines[@]}"; do [[ ! $line =~ $2 ]] || count=$((count + 1)); done
	test $count "$3" "$4" || ! printf '%s\n' "$count lines match $2 in:" "${lines[@]}" >&2
}

# asker_logged REGEX: a callback of the ULP has logged a line that matches.
asker_logged() { lines_match $asker_dir/log "$1" -ge 1; }

# asker_logged_times COUNT REGEX: exactly COUNT lines of that log match.
asker_logged_times() { lines_match $asker_dir/log "$2" -eq "$1"; }

# last_logged FIELD=VALUE...: the last line of that log has the fields.
last_logged() {
	local log

	log=$(<$asker_dir/log) && has_fields "${log##*$'\n'}" "$@"
}

# subscribe: the ULP subscribes to notices. This makes each port subscribe to the two traps about
# multicast groups as well, and the function waits for that.
subscribe() {
	local ca

	await sa_clients_ready && sa_reset && asker subscribe || return
	for ((ca = 0; ca < softib_cas; ca++)); do await softib_is $ca sa_subscribes -ge 2 || return; done
	await sa_clients_ready
}

#
# Scenarios
#

# path_replies CONTROL VALUE: sets a fault, as sa_fault does, in the SA's PathRecord replies to
# adapter 1.
path_replies() { sa_fault 1 replies attribute 0x35 && sa_fault 1 replies "$@"; }

# preload DGID DLID COUNT AGE-MS: preloads COUNT paths from adapter 1, as a resolver would, and
# prints how many the kernel has taken.
preload() { path_preload softib1 "${gids[1]}" "$(softib_lid 1)" "$@"; }

# trace_events GROUP[/EVENT]: empties $tracing/trace, enables the events, and defers disabling them.
trace_events() {
	mount_tracefs && : >"$tracing/trace" && trace_set "$1" 1 && defer trace_set "$1" 0
}

trace_set() { echo "$2" >"$tracing/events/$1/enable"; }

# forget_paths: flushes the cache. A test that uses other namespaces overrides this function.
forget_paths() { admin flush; }

reset_paths() {
	[ ! -d "$softib_controls" ] || softib_faults_clear
	asker stop count=8 && asker clear && forget_paths
}

# path_scenario TITLE FUNCTION [ARGUMENT...]: prints one result. The function starts with an empty
# cache, no softib faults and an idle ULP, and what it defers is undone after it. It runs in this
# shell without `set -e`, so it has to join its steps with `&&`.
path_scenario() { must reset_paths && check "$1" scoped "${@:2}"; }
