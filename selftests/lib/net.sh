# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# IP networks: namespaces, veth pairs (called cables), netem, and the software RDMA devices rxe
# (RoCE) and siw (iWARP). system.sh sources this file. Each function that creates something defers
# its removal. An empty NETNS means the initial namespace.
#
# Globals:
#   netem_base  the arguments of a netem qdisc that neither loses nor delays packets

netem_base=(netem limit 100000 rate 100gbit)

# add_netns NAME: creates a network namespace whose loopback is up.
add_netns() { ip netns add "$1" && defer remove_netns "$1" && ip -n "$1" link set lo up; }

# remove_netns NAME: deletes the namespace, if it exists.
remove_netns() { [ ! -e "/run/netns/$1" ] || ip netns delete "$1"; }

# in_netns NETNS PROGRAM [ARGUMENT...]: runs a program there; a shell function will not do. The
# program keeps this shell's mounts, so it sees debugfs, but its /sys/class/net is not the
# namespace's.
in_netns() {
	if [ -z "$1" ]; then "${@:2}"; else nsenter --net="/run/netns/$1" "${@:2}"; fi
}

# start_in_netns NETNS PROGRAM [ARGUMENT...]: starts the program in the background, and defers
# stopping it. $! is its process ID.
start_in_netns() {
	nsenter --net="$(netns_file "$1")" "${@:2}" &
	defer stop_process $!
}

netns_file() { if [ -z "$1" ]; then echo "/proc/$$/ns/net"; else echo "/run/netns/$1"; fi; }

# add_veth NETNS1 LINK1 ADDRESS1/PREFIX NETNS2 LINK2 ADDRESS2/PREFIX: creates a cable that is up.
add_veth() {
	ip link add "$2" ${1:+netns "$1"} type veth peer name "$5" ${4:+netns "$4"} &&
		defer remove_link "$1" "$2" &&
		link_up "$1" "$2" "$3" && link_up "$4" "$5" "$6"
}

# link_up NETNS LINK ADDRESS/PREFIX: adds the address, and sets the link up.
link_up() {
	local flags=

	[[ $3 != *:* ]] || flags=nodad
	ip ${1:+-n "$1"} -batch - <<<"address add $3 dev $2 $flags"$'\n'"link set $2 up"
}

# remove_link NETNS LINK: deletes the link, if it exists.
remove_link() { ip ${1:+-n "$1"} link delete "$2" 2>/dev/null || :; }

# link_mac NETNS LINK: prints the link's MAC address.
link_mac() {
	[[ $(ip ${1:+-n "$1"} link show "$2") =~ link/ether\ ([^ ]+) ]] && echo "${BASH_REMATCH[1]}"
}

# netem_add NETNS LINK: prepares one end of a cable for netem_set. Call it for both ends before rxe
# uses the cable, because rxe does not survive the sends that fail while a qdisc is added. Nor does
# rxe survive reordered packets, so a rate keeps the outgoing packets in order, and RPS steers all
# incoming packets to one CPU.
netem_add() {
	tc ${1:+-n "$1"} qdisc add dev "$2" root "${netem_base[@]}" &&
		${1:+ip netns exec "$1"} tee "/sys/class/net/$2/queues/rx-0/rps_cpus" <<<1 >/dev/null
}

# netem_set NETNS LINK [PARAMETER...]: replaces the netem parameters for what the link sends.
netem_set() { tc ${1:+-n "$1"} qdisc change dev "$2" root "${netem_base[@]}" "${@:3}"; }

# add_rdma NETNS rxe|siw DEVICE LINK: creates an RDMA device, and waits until its port is active.
add_rdma() {
	modprobe "${2/rxe/rdma_rxe}" &&
		in_netns "$1" rdma link add "$3" type "$2" netdev "$4" &&
		defer remove_rdma "$1" "$3" &&
		await rdma_active "$3"
}

# remove_rdma NETNS DEVICE: deletes the RDMA device, if it exists.
remove_rdma() { [ ! -e "/sys/class/infiniband/$2" ] || in_netns "$1" rdma link delete "$2"; }

# rdma_active DEVICE: the device's port is active.
rdma_active() { [ "$(<"/sys/class/infiniband/$1/ports/1/state")" = "4: ACTIVE" ]; }

# rxe_pair: creates the namespaces left and right, and joins them with `rxe_link 0`.
rxe_pair() { add_netns left && add_netns right && rxe_link 0; }

# rxe_link N: joins left and right with a cable that has an rxe device at each end. Left gets
# veth_lN, rxe_lN and 10.0.N.1, and right gets veth_rN, rxe_rN and 10.0.N.2.
rxe_link() {
	add_veth left "veth_l$1" "10.0.$1.1/24" right "veth_r$1" "10.0.$1.2/24" &&
		add_rdma left rxe "rxe_l$1" "veth_l$1" && add_rdma right rxe "rxe_r$1" "veth_r$1"
}

# rxe_netem N: prepares both ends of that cable for netem_set.
rxe_netem() { netem_add left "veth_l$1" && netem_add right "veth_r$1"; }

# ip_left ARGUMENT..., ip_right ARGUMENT...: runs `ip` in that namespace.
ip_left() { ip -n left "$@"; }
ip_right() { ip -n right "$@"; }

# siw_link N: creates a cable with a siw device at each end: veth_aN, siw_aN and 10.1.N.1 at one,
# and veth_bN, siw_bN and 10.1.N.2 at the other. Both are in the initial namespace, where siw
# creates its sockets. rdma_cm sends ARP over the cable, so each end has to accept a local sender.
siw_link() {
	add_veth '' "veth_a$1" "10.1.$1.1/24" '' "veth_b$1" "10.1.$1.2/24" &&
		echo 1 >"/proc/sys/net/ipv4/conf/veth_a$1/accept_local" &&
		echo 1 >"/proc/sys/net/ipv4/conf/veth_b$1/accept_local" &&
		add_rdma '' siw "siw_a$1" "veth_a$1" && add_rdma '' siw "siw_b$1" "veth_b$1"
}
