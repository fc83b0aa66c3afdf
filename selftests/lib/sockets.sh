# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# Ferry's sockets between the namespaces left and right, which two rxe cables (rails) join. On rail
# N, left is 10.0.N.1 and fd00:N::1, and right is 10.0.N.2 and fd00:N::2. Source this file after
# system.sh. It brings in admin.sh.
#
# Globals:
#   socket_parameters  the directory of rdma_ferry_sock's parameters
#   socket_netns       the namespaces whose connections are counted; a test may change it
#   connections        by name, the counters that read_connections or count_connections found last

# shellcheck source=selftests/lib/admin.sh
. "$SELFTESTS/lib/admin.sh"

socket_parameters=/sys/module/rdma_ferry_sock/parameters
socket_netns=(left right)
declare -A connections=()

#
# Set-up
#

# socket_rail N: joins left and right with an rxe cable that has IPv4 and IPv6, and can be cut.
socket_rail() {
	rxe_link "$1" && rxe_netem "$1" &&
		link_up left "veth_l$1" "fd00:$1::1/64" && link_up right "veth_r$1" "fd00:$1::2/64"
}

# load_socket_module: loads rdma_ferry_sock, and makes it wait long enough for a slow guest's first
# answer, so that no connection falls back to TCP for that reason.
load_socket_module() {
	load_module rdma_ferry_sock && echo $((30000 * FERRY_SLOWDOWN)) >$socket_parameters/wait_ms
}

# load_sockets: as load_socket_module, and also raises the timeouts of lanes and peers. The defaults
# suit hardware, but a guest on a busy host can stall for longer than they allow.
load_sockets() {
	load_socket_module && ferry set peer_silence_ms $((20000 * FERRY_SLOWDOWN)) &&
		ferry set lane_timeout_ms $((1000 * FERRY_SLOWDOWN)) &&
		ferry set peer_timeout_ms 600000
}

# sockets_up: creates the namespaces and both rails, and loads the module.
sockets_up() {
	add_netns left && add_netns right && socket_rail 0 && socket_rail 1 && load_sockets
}

#
# Programs and their sockets
#

# run_in NETNS PROGRAM [ARGUMENT...]: runs a program there under `ferry run`.
run_in() { in_netns "$1" ferry run "${@:2}"; }

# serve_in NETNS PORT PROGRAM [ARGUMENT...]: starts a server there under `ferry run`, defers
# stopping it, and waits until it listens on the port. $! is its process ID.
serve_in() { start_in_netns "$1" ferry run "${@:3}" && await listens "$1" "$2"; }

# succeeded PID: waits until the child has ended, which has to be with status 0.
succeeded() { await process_ended "$1" && wait "$1"; }

# has_socket NETNS REGEX: a whole line of the namespace's /proc/net/ferry_sockets matches.
has_socket() {
	local table

	table=$(in_netns "$1" cat /proc/net/ferry_sockets) &&
		matches $'\n'"$table"$'\n' $'\n'"$2"$'\n'
}

# listens NETNS PORT: one of Ferry's sockets listens on the port.
listens() { has_socket "$1" "[a-z]+ LISTEN [0-9]+ [0-9]+ [^ ]+:$2 [[:print:]]*"; }

# check_part TITLE FUNCTION [ARGUMENT...]: prints a result for the function, and then runs what the
# function has deferred. If FERRY_SCENARIOS is set, only functions whose names match it run.
check_part() { [[ ! $2 =~ ${FERRY_SCENARIOS:-} ]] || check "$1" scoped "${@:2}"; }

#
# What carried the connections
#

# read_connections: sets `connections` to the sums over socket_netns. The keys are the names in
# /proc/net/ferry_socket_stats, and TCP's own ActiveOpens, AttemptFails and PassiveOpens. Those
# count every TCP connection, over IPv4 or IPv6, even one whose program never used Ferry's sockets.
read_connections() {
	local name text fields headings i

	connections=([ferry_connects]=0 [ferry_accepts]=0 [tcp_connects]=0 [tcp_accepts]=0
		[ActiveOpens]=0 [AttemptFails]=0 [PassiveOpens]=0)
	for name in "${socket_netns[@]}"; do
		text=$(in_netns "$name" cat /proc/net/ferry_socket_stats /proc/net/snmp) || return
		headings=()
		while read -ra fields; do
			case ${fields[0]},${#headings[@]} in
			Tcp:,0) headings=("${fields[@]}") ;;
			Tcp:,*)
				for i in "${!headings[@]}"; do
					[[ -v connections[${headings[i]}] ]] || continue
					add_connections "${headings[i]}" "${fields[i]}"
				done
				;;
			*:,*) ;;
			*) add_connections "${fields[@]}" ;;
			esac
		done <<<"$text"
		((${#headings[@]})) || ! echo "$name has no counters for TCP" >&2 || return
	done
}

add_connections() { connections[$1]=$((${connections[$1]:-0} + $2)); }

# count_connections COMMAND...: runs the command, which has to succeed, and sets `connections` to
# what the command has added to each counter.
count_connections() {
	local -A connections_before
	local counter

	read_connections || return
	for counter in "${!connections[@]}"; do
		connections_before[$counter]=${connections[$counter]}
	done
	"$@" && read_connections || return
	for counter in "${!connections_before[@]}"; do
		add_connections "$counter" $((-${connections_before[$counter]}))
	done
}

# connections_hold EXPRESSION: the arithmetic expression is true. Its variables are the keys of
# `connections`.
connections_hold() {
	local counter summary=''

	for counter in "${!connections[@]}"; do
		local "$counter=${connections[$counter]}"
		summary+=" $counter=${connections[$counter]}"
	done
	holds "$1" || ! echo "with$summary" >&2
}

# over_ferry LEAST COMMAND...: the command succeeds, makes at least LEAST connections over Ferry,
# and makes none over TCP. A connection to a loopback address uses TCP, and so fails this. An
# attempt that TCP refuses is not a connection.
over_ferry() {
	count_connections "${@:2}" &&
		connections_hold "ferry_connects >= $1 && ferry_accepts >= $1" &&
		connections_hold 'tcp_connects + tcp_accepts + PassiveOpens == 0' &&
		connections_hold 'ActiveOpens == AttemptFails'
}

# over_tcp LEAST COMMAND...: the command succeeds, makes at least LEAST connections over TCP, and
# makes none over Ferry.
over_tcp() {
	count_connections "${@:2}" &&
		connections_hold "ActiveOpens >= $1 && PassiveOpens >= $1" &&
		connections_hold 'ferry_connects + ferry_accepts == 0'
}

#
# Faults
#

# cut_rail N: silently drops all packets on that rail, in both directions, until mend_rail or heal.
cut_rail() {
	until_healed mend_rail "$1" &&
		netem_set left "veth_l$1" loss 100% && netem_set right "veth_r$1" loss 100%
}

# mend_rail N: undoes that.
mend_rail() { netem_set left "veth_l$1" && netem_set right "veth_r$1"; }

# lanes_connected: waits until left has a usable lane on each rail. A lane that has failed before
# may still be on probation.
lanes_connected() { await lists_rows 2 left lane --state up,probation; }

# lane_is_down N: left has given up its lane on that rail.
lane_is_down() { lists_rows 0 left lane --state up,probation --dev "rxe_l$1"; }
