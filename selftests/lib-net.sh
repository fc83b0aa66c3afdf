# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Software RoCE and iWARP over veth. Source this after selftests/lib.sh.
# All that is made here goes again when the test ends. An empty NETNS means the
# initial namespace.

netem_base=(netem limit 100000 rate 100gbit)

# in_netns NETNS COMMAND...: a program, not a function. It keeps this shell's
# mounts, so debugfs stays in view, but /sys/class/net is not the namespace's.
in_netns() {
	if [ -z "$1" ]; then "${@:2}"; else nsenter --net="/run/netns/$1" "${@:2}"; fi
}

# start_in_netns NETNS COMMAND...: in the background, with its process ID in $!.
start_in_netns() {
	nsenter --net="$(netns_file "$1")" "${@:2}" &
	defer stop_process $!
}

netns_file() { if [ -z "$1" ]; then echo "/proc/$$/ns/net"; else echo "/run/netns/$1"; fi; }

# add_veth NETNS1 LINK1 ADDRESS1/PREFIX NETNS2 LINK2 ADDRESS2/PREFIX
add_veth() {
	ip link add "$2" ${1:+netns "$1"} type veth peer name "$5" ${4:+netns "$4"} &&
		defer remove_link "$1" "$2" &&
		link_up "$1" "$2" "$3" && link_up "$4" "$5" "$6"
}

# link_up NETNS LINK ADDRESS/PREFIX
link_up() {
	local flags=

	[[ $3 != *:* ]] || flags=nodad
	ip ${1:+-n "$1"} -batch - <<<"address add $3 dev $2 $flags"$'\n'"link set $2 up"
}

remove_link() { ip ${1:+-n "$1"} link delete "$2" 2>/dev/null || :; }

# netem_add NETNS LINK: at both ends of a cable, before rxe uses it. rxe survives neither the
# sends that fail while a qdisc is added, nor packets out of order. So a rate keeps them in
# order as they leave, and one CPU takes all that arrive.
netem_add() {
	tc ${1:+-n "$1"} qdisc add dev "$2" root "${netem_base[@]}" &&
		${1:+ip netns exec "$1"} tee "/sys/class/net/$2/queues/rx-0/rps_cpus" <<<1 >/dev/null
}

# netem_set NETNS LINK [PARAMETER...]: for what leaves it, in place of the earlier ones.
netem_set() { tc ${1:+-n "$1"} qdisc change dev "$2" root "${netem_base[@]}" "${@:3}"; }

# link_mac NETNS LINK
link_mac() {
	[[ $(ip ${1:+-n "$1"} link show "$2") =~ link/ether\ ([^ ]+) ]] && echo "${BASH_REMATCH[1]}"
}

# add_rdma NETNS rxe|siw DEVICE LINK: returns once the port is active.
add_rdma() {
	modprobe "${2/rxe/rdma_rxe}" &&
		in_netns "$1" rdma link add "$3" type "$2" netdev "$4" &&
		defer remove_rdma "$1" "$3" &&
		await rdma_active "$3"
}

# remove_rdma NETNS DEVICE: unless it is gone already.
remove_rdma() { [ ! -e "/sys/class/infiniband/$2" ] || in_netns "$1" rdma link delete "$2"; }

rdma_active() { [ "$(<"/sys/class/infiniband/$1/ports/1/state")" = "4: ACTIVE" ]; }

# rxe_pair: the namespaces left and right, joined by rxe_link 0.
rxe_pair() { add_netns left && add_netns right && rxe_link 0; }

# rxe_link N: one more cable. In left it is veth_lN, rxe_lN and 10.0.N.1; in
# right, veth_rN, rxe_rN and 10.0.N.2.
rxe_link() {
	add_veth left "veth_l$1" "10.0.$1.1/24" right "veth_r$1" "10.0.$1.2/24" &&
		add_rdma left rxe "rxe_l$1" "veth_l$1" && add_rdma right rxe "rxe_r$1" "veth_r$1"
}

# rxe_netem N: prepares that cable for netem_set.
rxe_netem() { netem_add left "veth_l$1" && netem_add right "veth_r$1"; }

# siw_link N: siw's sockets live in the initial namespace, so both ends do:
# veth_aN, siw_aN and 10.1.N.1; veth_bN, siw_bN and 10.1.N.2. rdma_cm sends ARP
# over the veth, so each end has to accept a local sender.
siw_link() {
	add_veth '' "veth_a$1" "10.1.$1.1/24" '' "veth_b$1" "10.1.$1.2/24" &&
		echo 1 >"/proc/sys/net/ipv4/conf/veth_a$1/accept_local" &&
		echo 1 >"/proc/sys/net/ipv4/conf/veth_b$1/accept_local" &&
		add_rdma '' siw "siw_a$1" "veth_a$1" && add_rdma '' siw "siw_b$1" "veth_b$1"
}
