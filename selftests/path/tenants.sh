#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A namespace pays for its own paths, and takes nothing that the host or another one needs.
# kernels: stock

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

cgroups=$TMP/cgroups

# A process in left has a cgroup of its own.
tenant_up() {
	mkdir "$cgroups" && mount -t cgroup2 none "$cgroups" && defer umount "$cgroups" &&
		echo +memory >"$cgroups/cgroup.subtree_control" &&
		mkdir "$cgroups/tenant" && defer rmdir "$cgroups/tenant" || return
	start_in_netns left sleep infinity
	echo $! >"$cgroups/tenant/cgroup.procs" && await prints sleep cat /proc/$!/comm
}

# fill COUNT: left asks for so many addresses.
fill() {
	netns=left tell start to=::ffff:10.9.0.1 via=resolve "count=$1" gid_step=1 timeout=100000 &&
		says "$1 found" finish
}

# own NETNS COUNTER
own() { [[ $'\n'$(ferry -n "$1" stats) =~ $'\n'$2\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

tenant_slab() { awk '$1 == "slab" { print $2 }' "$cgroups/tenant/memory.stat"; }

pays_at_least() { test "$(tenant_slab)" -ge "$1"; }

memory_is_charged() {
	local before

	before=$(tenant_slab) && fill 400 && await pays_at_least $((before + 400 * 128))
}

counters_are_apart() {
	path 1 0 && fill 30 && prints 30 own left address_entries && prints 0 own left path_entries &&
		prints 0 own right address_entries && counter_is address_entries -eq 30
}

cache_is_shared() {
	setting path_max_entries 200 && prints 200 preload "$nobody" 9 200 0 &&
		netns=right tell ask to=10.0.0.1 && fill 300 && test "$(own left address_entries)" -le 64 &&
		counter_is path_entries -eq 200 && netns=right tell ask to=10.0.0.1 via=lookup &&
		has "$said" "source=$from_cache" && admin flush /run/netns/left &&
		prints 0 own left address_entries && counter_is address_entries -eq 1
}

questions_are_shared() {
	setting path_max_waiting 8 &&
		netns=left tell start to=::ffff:10.0.0.100 via=resolve count=20 gid_step=1 timeout=100000 &&
		finds "source=$from_sa" 1 0 && netns=right tell ask to=10.0.0.1 && has "$said" wire=2 &&
		tell finish && matches "$said" '(^|[^0-9])12 -EBUSY'
}

# The dead ones would take a minute to solicit, and the live one is not known either.
dead_neighbours_wait_apart() {
	ip -n left route add 10.7.0.0/16 dev veth_l0 && defer ip -n left route delete 10.7.0.0/16 &&
		ip -n right neighbour flush all &&
		netns=left tell start to=::ffff:10.7.0.1 via=resolve count=4000 gid_step=1 timeout=200000 &&
		netns=right tell ask to=10.0.0.1 && has "$said" "source=$from_neighbour" &&
		netns=left tell ask to=10.0.0.2 && has "$said" "source=$from_neighbour" &&
		counter_is path_waiting -ge 1000 && tell cancel && tell finish
}

other_routes_change() {
	local n

	fill 20 || return
	for n in {0..199}; do echo "route add 64.0.$n.0/24 via 10.0.0.2"; done >"$TMP/routes"
	echo 'route add 10.9.0.7/32 via 10.0.0.2' >>"$TMP/routes"
	ip -n left -batch "$TMP/routes" && netns=left says -EAGAIN ask to=10.9.0.7 via=lookup &&
		netns=left tell ask to=10.9.0.8 via=lookup && has "$said" "source=$from_cache"
}

# The veth goes only when nothing holds its namespace.
deleted_with_echo() {
	add_netns brief && add_veth brief veth_x 10.5.0.1/24 '' veth_y 10.5.0.2/24 &&
		add_rdma brief rxe rxe_x veth_x && ferry -n brief set echo on &&
		matches "$(ferry -n brief node)" '7470, listening' && remove_netns brief &&
		await not ip link show veth_y
}

forget_paths() { admin flush && admin flush /run/netns/left && admin flush /run/netns/right; }

must softib_up 2
must rxe_pair
must ip -n left route add default via 10.0.0.2
must tenant_up
must ferry_up
must hold_netns left
must hold_netns right

scenario "a namespace's paths are charged to its cgroup" memory_is_charged
scenario "a namespace sees its own counters" counters_are_apart
scenario "it evicts and flushes only its own" cache_is_shared
scenario "its questions leave room for the host's and another's" questions_are_shared
scenario "a route takes only the paths in its prefix" other_routes_change
scenario "a deleted namespace goes, even with echo on" deleted_with_echo
scenario "its dead neighbours hold up no live one" dead_neighbours_wait_apart
