# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Two nodes with several ports in one guest, and what can go wrong between them.
# Documentation/testing.rst describes the functions.

# shellcheck source=selftests/lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"
# shellcheck source=selftests/ha/lib-lanes.sh
. "$SELFTESTS/ha/lib-lanes.sh"

shopt -s extglob
# The load takes all the CPU that it is left.
renice -n -20 $$ >/dev/null
a=a b=b
# A rail is a port of each node, and what joins them. By "NODE RAIL":
declare -A rail_address=() rail_device=()

# rail_end NODE RAIL ADDRESS DEVICE
rail_end() { rail_address[$1 $2]=$3 rail_device[$1 $2]=$4; }

# rxe_cable N: as rxe_link, but its right end is in the initial namespace.
rxe_cable() {
	add_veth left "veth_l$1" "10.0.$1.1/24" '' "veth_r$1" "10.0.$1.2/24" &&
		netem_add left "veth_l$1" && netem_add '' "veth_r$1" &&
		add_rdma left rxe "rxe_l$1" "veth_l$1" && add_rdma '' rxe "rxe_r$1" "veth_r$1"
}

# rails_up [SM-OPTION...]: rxe0 and rxe1, which are two subnets, and ib0 and ib1, which
# share a switch. a lives in the namespace left. b lives in the initial one, the only one
# to which rdma_cm gives requests for a GID.
rails_up() {
	local n

	add_netns left && rxe_cable 0 && rxe_cable 1 && softib_up 5 "$@" || return
	wire_end a '' '' left && wire_end b '' '' || return
	for n in 0 1; do
		rail_end a "rxe$n" "10.0.$n.1" "rxe_l$n"
		rail_end b "rxe$n" "10.0.$n.2" "rxe_r$n"
		rail_end a "ib$n" "$(softib_gid $((n + 1)))" "softib$((n + 1))"
		rail_end b "ib$n" "$(softib_gid $((n + 3)))" "softib$((n + 3))"
	done
}

# ports NODE RAIL...: those that it will start with. Peers dial the first.
ports() {
	local rail

	address[$1]=${rail_address[$1 $2]} addresses[$1]=''
	for rail in "${@:2}"; do addresses[$1]+=${addresses[$1]:+,}${rail_address[$1 $rail]}; done
}

# nodes_on RAIL...
nodes_on() { ports a "$@" && ports b "$@" && nodes_up; }

# patience MS: for a lane that is mute. The defaults suit hardware, but a guest on a busy
# host can stand still for longer.
patience() {
	ferry set peer_silence_ms $((20000 * FERRY_SLOWDOWN)) &&
		ferry set lane_timeout_ms $(($1 * FERRY_SLOWDOWN)) && ferry set peer_timeout_ms 600000
}

# until_healed COMMAND...: undoes a fault. The file outlives a scenario's subshell.
until_healed() { echo "${*@Q}" >>"$TMP/faults"; }

heal() {
	local commands status=0

	[ -s "$TMP/faults" ] || return 0
	mapfile -t commands <"$TMP/faults"
	: >"$TMP/faults"
	while ((${#commands[@]})); do
		eval "${commands[-1]}" || status=1
		unset 'commands[-1]'
	done
	return "$status"
}

# setting NAME VALUE: until healed.
setting() { until_healed ferry set "$1" "$(ferry get "$1")" && ferry set "$1" "$2"; }

# netem RAIL PARAMETER...: both ways.
netem() {
	netem_set left "veth_l${1#rxe}" "${@:2}" && until_healed netem_set left "veth_l${1#rxe}" &&
		netem_from_b "$@"
}

netem_from_b() {
	netem_set '' "veth_r${1#rxe}" "${@:2}" && until_healed netem_set '' "veth_r${1#rxe}"
}

# softib_fault RAIL CONTROL VALUE USUAL: at b's adapter.
softib_fault() {
	local ca=${rail_device[b $1]#softib}

	softib_set "$ca" "$2" "$3" && until_healed softib_set "$ca" "$2" "$4"
}

# stall CONTROL NODE RAIL: until healed.
stall() {
	local ca=${rail_device[$2 $3]#softib}

	softib_set "$ca" "$1" 1
	until_healed softib_set "$ca" "$1" 0
}

# unplug_rxe RAIL NODE
unplug_rxe() { remove_rdma "${netns[$2]}" "${rail_device[$2 $1]}"; }

plug_rxe() {
	local name=${rail_device[$2 $1]}

	in_netns "${netns[$2]}" rdma link add "$name" type rxe netdev "veth_${name#*_}"
}

# Each of these faults takes a rail, and lasts until healed.

blackhole() {
	case $1 in
	rxe?) netem "$1" loss 100% ;;
	ib?) softib_fault "$1" blackhole 1 0 ;;
	esac
}

# A link that goes down breaks rxe's queue pair for connection management for good.
renew_devices() { unplug_rxe "$1" a && unplug_rxe "$1" b && plug_rxe "$1" a && plug_rxe "$1" b; }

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

# What b sends is lost, while what a sends still lands.
one_way() {
	case $1 in
	rxe?) netem_from_b "$1" loss 100% ;;
	ib?) softib_fault "$1" rc/mute 1 0 ;;
	esac
}

# delay RAIL MS
delay() {
	case $1 in
	rxe?) netem "$1" delay "$2ms" ;;
	ib?) softib_fault "$1" rc/delay_ms "$2" 0 ;;
	esac
}

# unplug RAIL [NODE]: removes its device; by default b's.
unplug() {
	local node=${2:-b}
	local name=${rail_device[$node $1]}

	until_healed await rdma_active "$name"
	case $1 in
	rxe?) unplug_rxe "$1" "$node" && until_healed plug_rxe "$1" "$node" ;;
	ib?) softib_present "${name#softib}" 0 && until_healed softib_present "${name#softib}" 1 ;;
	esac
}

# trial TITLE FUNCTION [ARGUMENT...]: a scenario whose faults are healed afterwards.
trial() {
	scenario "$@"
	must heal
}

monitor_hears() { ferry_at "$1" path flush && test -s "$TMP/events.$1"; }

# monitors_start: `ferry monitor` runs beside each node.
monitors_start() {
	local node

	for node in a b; do
		start_in_netns "${netns[$node]}" ferry monitor >>"$TMP/events.$node" 2>&1
		await monitor_hears "$node" || return
	done
}

events_forget() { : >"$TMP/events.a" && : >"$TMP/events.b"; }

# event_shown NODE-PATTERN EXTENDED-REGEX
# shellcheck disable=SC2086
event_shown() { grep -qE "^$2\$" "$TMP"/events.$1 || ! tail -n 20 "$TMP"/events.$1 >&2; }

# Prints how many of each RDMA resource there are, over all devices.
resources() {
	rdma resource show | awk '{ for (i = 3; i < NF; i += 2) sum[$i] += $(i + 1) }
		END { print "pd", sum["pd"], "cq", sum["cq"], "qp", sum["qp"], "mr", sum["mr"] }'
}
