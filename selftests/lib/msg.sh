# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# The message service between two nodes, a and b, on any transport: setting up the devices and the
# nodes, opening channels, sending traffic and inspecting lanes. Source this file after system.sh.
# It brings in ulp.sh.
#
# Globals:
#   transport    the transport in use: rxe, siw or softib
#   transports   all transports that are set up
#   a, b         the names of the two nodes in use, which are also the names of their clients
#   address      by node, the address that peers dial
#   addresses    by node that has several ports, all of its addresses with commas between them
#   device       by node, its RDMA device
#   netns        by node, its network namespace; netns_fd has an open descriptor of it
#   key          the key of the region that export_region made last
#   lane_rows    the rows that read_lanes found last
#   load_bulk    the sizes of bulk data that start_load sends in turn; a test may change it
#   small_edges  sizes of bulk data around that of a frame, and around the most that frames carry

# shellcheck source=selftests/lib/ulp.sh
. "$SELFTESTS/lib/ulp.sh"

declare -A address=() addresses=() device=() netns=() netns_fd=()
transports=()
load_bulk=0,5000,0
small_edges=1,4095-4097,16383-16385

#
# Transports and nodes
#

# transport_use rxe|siw|softib: makes $a and $b name the two nodes of that transport.
transport_use() { transport=$1 a=$1-a b=$1-b; }

# define_node NODE ADDRESS DEVICE [NETNS]: records where a node will run. It does not start the
# node.
define_node() {
	local fd

	address[$1]=$2 device[$1]=$3 netns[$1]=${4:-}
	[ $# = 4 ] || return 0
	exec {fd}<"/run/netns/$4" || return
	netns_fd[$1]=$fd
	defer close_fd "$fd"
}

close_fd() { local fd=$1 && exec {fd}<&-; }

# transport_up rxe|siw|softib [SM-OPTION...]: creates two connected devices, and calls
# transport_use.
transport_up() {
	transport_use "$1"
	transports+=("$1")
	case $1 in
	rxe)
		rxe_pair && rxe_netem 0 &&
			define_node "$a" 10.0.0.1 rxe_l0 left && define_node "$b" 10.0.0.2 rxe_r0 right
		;;
	siw) siw_link 0 && define_node "$a" 10.1.0.1 siw_a0 && define_node "$b" 10.1.0.2 siw_b0 ;;
	softib)
		softib_up 3 "${@:2}" && define_node "$a" "$(softib_gid 1)" softib1 &&
			define_node "$b" "$(softib_gid 2)" softib2
		;;
	esac
}

# transport_cut: silently drops all packets to b, until transport_heal or the scenario's end.
transport_cut() {
	: >"$TMP/cut.$transport"
	case $transport in
	softib) softib_set 2 blackhole 1 ;;
	siw) tc qdisc add dev lo root netem loss 100% ;;
	rxe) netem_set left veth_l0 loss 100% ;;
	esac
}

# transport_heal: undoes transport_cut.
transport_heal() {
	[ -e "$TMP/cut.$transport" ] || return 0
	rm "$TMP/cut.$transport"
	case $transport in
	softib) softib_set 2 blackhole 0 ;;
	siw) tc qdisc delete dev lo root ;;
	rxe) netem_set left veth_l0 ;;
	esac
}

transport_heal_all() {
	local transport

	for transport in "${transports[@]}"; do transport_heal; done
}

# device_present NODE 0|1: removes the node's device, or adds it again and waits until it is active.
device_present() {
	local name=${device[$1]}

	case $transport$2 in
	softib?) softib_present "${name#softib}" "$2" ;;
	*0) remove_rdma "${netns[$1]}" "$name" ;;
	*1) in_netns "${netns[$1]}" rdma link add "$name" type "$transport" netdev "veth_${name#*_}" ;;
	esac
	[ "$2" = 0 ] || await rdma_active "$name"
}

# node_up NODE: starts the node, with a client of the same name.
node_up() {
	local addrs=${addresses[$1]:-${address[$1]}}

	ulp "node $1 addrs=$addrs ${netns_fd[$1]:+netns=${netns_fd[$1]}}; client $1 node=$1"
}

# nodes_up: starts a and b.
nodes_up() { node_up "$a" && node_up "$b"; }

# default_nodes_up: registers the clients a and b with the default nodes of their namespaces.
default_nodes_up() { ulp "client $a netns=${netns_fd[$a]}; client $b netns=${netns_fd[$b]}"; }

# between_nodes TITLE FUNCTION [ARGUMENT...]: a scenario that starts with a and b running.
between_nodes() {
	[[ $2 =~ ${FERRY_SCENARIOS:-} ]] || return 0
	FERRY_SCENARIOS='' scenario "$1" with_nodes "${@:2}"
}

with_nodes() {
	nodes_up
	"$@"
}

# full_or_brief FULL BRIEF: sets REPLY to FULL, or to BRIEF on a slow kernel or if the test has set
# `brief`.
full_or_brief() {
	if [[ $FERRY_SLOWDOWN != 1 || -n ${brief:-} ]]; then REPLY=$2; else REPLY=$1; fi
}

# ferry_at NODE ARGUMENT...: runs `ferry` in the node's namespace.
ferry_at() { in_netns "${netns[$1]}" ferry "${@:2}"; }

# read_node_counter NAME: sets REPLY to that counter of `ferry stats` in the namespace of the node
# a.
read_node_counter() {
	[[ $'\n'$(ferry_at "$a" stats) =~ $'\n'$1\ ([0-9]+) ]] && REPLY=${BASH_REMATCH[1]}
}

# node_counter_exceeds NAME NUMBER: that counter is above the number.
node_counter_exceeds() { read_node_counter "$1" && holds "$REPLY > $2"; }

#
# Lanes
#

# read_lanes NODE [FIELD=PATTERN...]: sets lane_rows to the node's rows of `ferry lane list` that
# match. A field is a heading in lower case, and a pattern is an extended glob.
read_lanes() {
	local listing line filter

	lane_rows=()
	listing=$(rows ferry_at "$1" lane list) || return
	while read -r line; do
		line=" $line "
		for filter in "node=$1" "${@:2}"; do
			[[ $line = *\ ${filter/=/ }\ * ]] || continue 2
		done
		lane_rows+=("$line")
	done <<<"$listing"
}

# lane_field INDEX FIELD: sets REPLY to a field of one of the lane_rows.
lane_field() { [[ ${lane_rows[$1]} =~ \ $2\ ([^ ]+) ]] && REPLY=${BASH_REMATCH[1]}; }

# lanes_are COUNT NODE [FIELD=PATTERN...]: read_lanes finds exactly COUNT lanes.
lanes_are() {
	read_lanes "${@:2}" || return
	[ ${#lane_rows[@]} = "$1" ] || ! { echo "not $1 lanes: ${*:2}" &&
		ferry_at "$2" lane list --all; } >&2
}

# lanes_up COUNT: waits until a and b each have COUNT lanes that are up.
lanes_up() { await lanes_are "$1" "$a" state=up && await lanes_are "$1" "$b" state=up; }

# lanes_in_use COUNT: waits until a's channels are spread over COUNT lanes.
lanes_in_use() { await lanes_are "$1" "$a" 'channels=[1-9]*([0-9])'; }

# has_one_lane: a has exactly one lane that is up, and every RC queue pair is one of Ferry's queues.
has_one_lane() {
	in_netns "${netns[$a]}" ferry -H lane list --state up --node "$a" | prints 1 wc -l &&
		prints "$(counter queues)" queue_pairs
}

#
# Channels and traffic. Most of these rely on a scenario's `set -e` to stop at a failure.
#

# channel NAME [ARGUMENT...]: opens a channel from a to a new service of b's. The arguments go to
# the ULP's `listen` and `connect` alike.
channel() {
	ulp "listen $1 client=$b ${*:2}; connect $1 client=$a to=${address[$b]} ${*:2}" &&
		channel_wait "$1"
}

# channel_wait NAME: waits until both ends of the channel are connected.
channel_wait() { ulp_wait "$1" connected=1 && ulp_wait "$1.0" connected=1; }

# pinned_channel NAME CPU [ARGUMENT...]: as `channel`, with the client's end bound to that CPU.
pinned_channel() {
	ulp "listen $1 client=$b ${*:3}; connect $1 client=$a to=${address[$b]} cpu=$2 ${*:3}"
	channel_wait "$1"
}

# connect_fails ERRNO NAME [ARGUMENT...]: a channel from a to b fails to connect, with that errno.
connect_fails() {
	ulp connect "$2" "client=$a" "to=${address[$b]}" "${@:3}"
	end_fails "$2" "$1"
	end_is "$2" connected=0
}

# watch_b NAME [ARGUMENT...]: makes a watch b, and waits for the event that b has joined.
watch_b() {
	ulp watch "$1" "client=$a" "to=${address[$b]}" "${@:2}"
	ulp_wait "$1" joined=1
}

# export_region END [ARGUMENT...]: exports a region at that end, and sets `key`.
export_region() {
	ulp export "$@"
	end_read "$1"
	key=${end[key]}
}

# exchange_messages CHANNEL: sends a few messages of every kind both ways, and audits them.
exchange_messages() {
	ulp "start $1 kind=mixed len=8-23 bulk=0,5000; start $1.0 kind=mixed len=8-23 reply_room=5000"
	audit_whole "$1"
}

# start_traffic CHANNEL: starts endless messages of every kind, and endless writes with signals,
# both ways.
start_traffic() {
	local name other=$1.0

	for name in "$1" "$1.0"; do
		ulp export "$other" size=20000
		end_read "$other"
		ulp start "$name" kind=mixed len=8-1000 bulk=0,20000,0 reply_room=0,9000 count=0
		ulp start "$name" from=irqs_off kind=write "key=${end[key]}" bulk=20000 count=0 parallel=1 signal=1
		other=$1
	done
}

# start_load CHANNEL...: starts endless messages, requests and bulk data both ways. Unlike
# start_traffic, it reads back each write to a region, which exposes a write that lands late.
start_load() {
	local channel name other

	for channel; do
		other=$channel.0
		for name in "$channel" "$channel.0"; do
			export_region "$other" size=3000
			ulp start "$name" kind=mixed len=8-1000 "bulk=$load_bulk" reply_room=0,3000 \
				count=0 parallel=2
			ulp start "$name" from=irqs_off kind=exchange "key=$key" bulk=3000 count=0 parallel=2
			other=$channel
		done
	done
}

# await_load CHANNEL...: waits until more has arrived in each direction than can have been in flight
# when it was called.
await_load() {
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

# stop_load CHANNEL...: stops the traffic, and audits that none of it was lost.
stop_load() {
	local channel

	for channel; do ulp "stop $channel; stop $channel.0"; done
	for channel; do audit_whole "$channel"; done
}

# two_busy_lanes: opens the channels c and d, one on each of two lanes, and starts their load.
two_busy_lanes() {
	channel c
	lanes_up 2
	channel d
	lanes_in_use 2
	start_load c d
	await_load c d
}

#
# Steps for channels with any flags. MEMORY is an argument of the ULP's, such as layout=ragged.
#

# transfer_bulk CHANNEL SIZES [MEMORY...]: sends bulk data of those sizes in requests and in their
# replies, and audits it.
transfer_bulk() {
	ulp start "$1" kind=request len=8,4096,0 "bulk=$2" "reply_room=$2" parallel=3 "${@:3}"
	audit_whole "$1"
}

# access_region CHANNEL [MEMORY...]: reads a whole region, writes its middle, and verifies that the
# bytes on either side are untouched.
access_region() {
	export_region "$1.0" size=40000 seed=1 "${@:2}"
	ulp start "$1" kind=read "key=$key" seed=1 bulk=40000 "${@:2}"
	ulp_wait "$1" idle=1
	end_run "$1" kind=write "key=$key" seed=2 offset=999 bulk=39000 "${@:2}"
	ulp "verify $1.0 seed=1 len=999; verify $1.0 seed=2 offset=999 len=39000"
	ulp "verify $1.0 seed=1 offset=39999; revoke $1.0"
}

# reconnect_during_bulk CHANNEL [MEMORY...]: replaces the lane while bulk data moves both ways, and
# audits the traffic.
reconnect_during_bulk() {
	local lanes

	lanes=$(counter lanes_started)
	ulp "set $1.0 on=get_buffer do=reconnect every=5"
	ulp start "$1.0" kind=mixed len=8-300 bulk=3000,0,20000 count=8 "${@:2}"
	ulp start "$1" kind=request len=8 bulk=40000,5000 reply_room=5000,40000,0 count=8 "${@:2}"
	audit_whole "$1"
	ulp set "$1.0" on=nothing
	holds "$(counter lanes_started) > $lanes"
}
