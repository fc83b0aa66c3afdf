# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# High availability: two nodes with several ports each in one guest, and the faults that can come
# between them. A rail is one port of each node and the network that joins the two. Every fault
# lasts until `heal` or the scenario's end. Source this file after system.sh. It brings in msg.sh,
# and names the nodes a and b.
#
# Globals:
#   rail_address  by "NODE RAIL", the address of that port
#   rail_device   by "NODE RAIL", the device of that port

# shellcheck source=selftests/lib/msg.sh
. "$SELFTESTS/lib/msg.sh"

# The traffic uses all the CPU time that it can get, and would starve this shell.
renice -n -20 $$ >/dev/null
a=a b=b
declare -A rail_address=() rail_device=()

#
# Rails
#

# define_port NODE RAIL ADDRESS DEVICE: records the node's port on that rail.
define_port() { rail_address[$1 $2]=$3 rail_device[$1 $2]=$4; }

# rxe_cable N: as rxe_link and rxe_netem, but with the right end in the initial namespace.
rxe_cable() {
	add_veth left "veth_l$1" "10.0.$1.1/24" '' "veth_r$1" "10.0.$1.2/24" &&
		netem_add left "veth_l$1" && netem_add '' "veth_r$1" &&
		add_rdma left rxe "rxe_l$1" "veth_l$1" && add_rdma '' rxe "rxe_r$1" "veth_r$1"
}

# rails_up [SM-OPTION...]: creates four rails. rxe0 and rxe1 are separate subnets, and ib0 and ib1
# share a switch. Node a is in the namespace left. Node b is in the initial namespace, because
# rdma_cm delivers connection requests for a GID only there.
rails_up() {
	local n

	add_netns left && rxe_cable 0 && rxe_cable 1 && softib_up 5 "$@" || return
	define_node a '' '' left && define_node b '' '' || return
	for n in 0 1; do
		define_port a "rxe$n" "10.0.$n.1" "rxe_l$n"
		define_port b "rxe$n" "10.0.$n.2" "rxe_r$n"
		define_port a "ib$n" "$(softib_gid $((n + 1)))" "softib$((n + 1))"
		define_port b "ib$n" "$(softib_gid $((n + 3)))" "softib$((n + 3))"
	done
}

# choose_ports NODE RAIL...: chooses the ports that the node will start with. Peers dial the first.
choose_ports() {
	local rail

	address[$1]=${rail_address[$1 $2]} addresses[$1]=''
	for rail in "${@:2}"; do addresses[$1]+=${addresses[$1]:+,}${rail_address[$1 $rail]}; done
}

# nodes_on RAIL...: starts a and b, each with a port on each of the rails.
nodes_on() { choose_ports a "$@" && choose_ports b "$@" && nodes_up; }

# relax_timeouts LANE-TIMEOUT-MS: sets lane_timeout_ms, and raises the timeouts for peers. The
# defaults suit hardware, but a guest on a busy host can stall for longer than they allow.
relax_timeouts() {
	ferry set peer_silence_ms $((20000 * FERRY_SLOWDOWN)) &&
		ferry set lane_timeout_ms $(($1 * FERRY_SLOWDOWN)) && ferry set peer_timeout_ms 600000
}

#
# Faults
#

# set_until_healed NAME VALUE: changes a setting.
set_until_healed() { until_healed ferry set "$1" "$(ferry get "$1")" && ferry set "$1" "$2"; }

# netem RAIL PARAMETER...: applies netem to both directions of an rxe rail.
netem() {
	netem_set left "veth_l${1#rxe}" "${@:2}" && until_healed netem_set left "veth_l${1#rxe}" &&
		netem_from_b "$@"
}

netem_from_b() {
	netem_set '' "veth_r${1#rxe}" "${@:2}" && until_healed netem_set '' "veth_r${1#rxe}"
}

# softib_fault RAIL CONTROL VALUE NORMAL-VALUE: sets a control of b's adapter on an InfiniBand rail.
softib_fault() {
	local ca=${rail_device[b $1]#softib}

	softib_set "$ca" "$2" "$3" && until_healed softib_set "$ca" "$2" "$4"
}

# stall_adapter stall_cm|stall_dereg NODE RAIL: sets that control of the node's softib adapter.
stall_adapter() {
	local ca=${rail_device[$2 $3]#softib}

	softib_set "$ca" "$1" 1
	until_healed softib_set "$ca" "$1" 0
}

# blackhole RAIL: silently drops all packets.
blackhole() {
	case $1 in
	rxe?) netem "$1" loss 100% ;;
	ib?) softib_fault "$1" blackhole 1 0 ;;
	esac
}

# one_way RAIL: drops what b sends, while what a sends still arrives.
one_way() {
	case $1 in
	rxe?) netem_from_b "$1" loss 100% ;;
	ib?) softib_fault "$1" rc/mute 1 0 ;;
	esac
}

# delay RAIL MS: delays packets.
delay() {
	case $1 in
	rxe?) netem "$1" delay "$2ms" ;;
	ib?) softib_fault "$1" rc/delay_ms "$2" 0 ;;
	esac
}

# These two take a rail and a node.
unplug_rxe() { remove_rdma "${netns[$2]}" "${rail_device[$2 $1]}"; }
plug_rxe() {
	local name=${rail_device[$2 $1]}

	in_netns "${netns[$2]}" rdma link add "$name" type rxe netdev "veth_${name#*_}"
}

# After its link has been down, an rxe device's QP 1 never works again, so no connection can be
# made. This replaces both devices of the rail $1.
renew_devices() { unplug_rxe "$1" a && unplug_rxe "$1" b && plug_rxe "$1" a && plug_rxe "$1" b; }

# link_down RAIL: takes the link down at b's port.
link_down() {
	until_healed await rdma_active "${rail_device[b $1]}"
	case $1 in
	rxe?)
		until_healed renew_devices "$1"
		ip link set "veth_r${1#rxe}" down && until_healed ip link set "veth_r${1#rxe}" up
		;;
	ib?) softib_fault "$1" link 0 1 ;;
	esac
}

# unplug RAIL [NODE]: removes the node's device on that rail. The default node is b.
unplug() {
	local node=${2:-b}
	local name=${rail_device[$node $1]}

	until_healed await rdma_active "$name"
	case $1 in
	rxe?) unplug_rxe "$1" "$node" && until_healed plug_rxe "$1" "$node" ;;
	ib?) softib_present "${name#softib}" 0 && until_healed softib_present "${name#softib}" 1 ;;
	esac
}

# fails_over FAULT RAIL OTHER-RAIL: a scenario in which RAIL suffers one of the faults above under
# load. Both channels have to move to OTHER-RAIL, and lose nothing.
fails_over() {
	local failovers

	nodes_on "$2" "$3"
	two_busy_lanes
	read_node_counter failovers
	failovers=$REPLY
	"$1" "$2"
	await lanes_are 1 a state=up channels=2 "dev=${rail_device[a $3]}/1"
	await_load c d
	await node_counter_exceeds failovers "$failovers"
	stop_load c d
}

#
# Events
#

monitor_hears() { ferry_at "$1" path flush && test -s "$TMP/events.$1"; }

# monitors_start: runs `ferry monitor` in each node's namespace, and waits until both listen.
monitors_start() {
	local node

	for node in a b; do
		start_in_netns "${netns[$node]}" ferry monitor >>"$TMP/events.$node" 2>&1
		await monitor_hears "$node" || return
	done
}

# events_forget: discards what the monitors have printed so far.
events_forget() { : >"$TMP/events.a" && : >"$TMP/events.b"; }

# event_shown NODE-GLOB REGEX: the monitor of such a node has printed a line that matches.
# shellcheck disable=SC2086
event_shown() { grep -qE "^$2\$" "$TMP"/events.$1 || ! tail -n 20 "$TMP"/events.$1 >&2; }
