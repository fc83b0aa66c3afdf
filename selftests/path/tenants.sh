#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a network namespace cannot use the path service at the expense of the host or of
# another namespace. Its paths are charged to its cgroup, it sees, evicts and flushes only its own
# entries, its queries leave room for those of others, and Ferry does not keep it alive.
# Set-up: the namespaces left and right, joined by rxe, and two softib adapters for the host.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

cgroups=$TMP/cgroups

# Starts a process in left that has a cgroup of its own.
tenant_up() {
	mkdir "$cgroups" && mount -t cgroup2 none "$cgroups" && defer umount "$cgroups" &&
		echo +memory >"$cgroups/cgroup.subtree_control" &&
		mkdir "$cgroups/tenant" && defer rmdir "$cgroups/tenant" || return
	start_in_netns left sleep infinity
	echo $! >"$cgroups/tenant/cgroup.procs" && await prints sleep cat /proc/$!/comm
}

# fill COUNT: left resolves that many addresses.
fill() {
	asker_netns=left asker start to=::ffff:10.9.0.1 via=resolve "count=$1" gid_step=1 timeout=100000 &&
		asker_says "$1 found" finish
}

# own NETNS COUNTER: prints the counter as that namespace sees it.
own() { [[ $'\n'$(ferry -n "$1" stats) =~ $'\n'$2\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

tenant_slab() { awk '$1 == "slab" { print $2 }' "$cgroups/tenant/memory.stat"; }

pays_at_least() { test "$(tenant_slab)" -ge "$1"; }

memory_is_charged() {
	local before

	before=$(tenant_slab) && fill 400 && await pays_at_least $((before + 400 * 128))
}

counters_are_apart() {
	query 1 0 && fill 30 && prints 30 own left address_entries && prints 0 own left path_entries &&
		prints 0 own right address_entries && path_counter_is address_entries -eq 30
}

# A namespace that fills the cache evicts only its own entries, and flushes only its own.
cache_is_shared() {
	set_scoped path_max_entries 200 && prints 200 preload "$absent_gid" 9 200 0 &&
		asker_netns=right asker ask to=10.0.0.1 && fill 300 &&
		test "$(own left address_entries)" -le 64 &&
		path_counter_is path_entries -eq 200 &&
		asker_netns=right asker ask to=10.0.0.1 via=lookup &&
		has_fields "$said" "source=$from_cache" && admin flush /run/netns/left &&
		prints 0 own left address_entries && path_counter_is address_entries -eq 1
}

# A namespace that reaches path_max_waiting gets EBUSY, while the host and another namespace can
# still ask.
waiters_are_shared() {
	set_scoped path_max_waiting 8 &&
		asker_netns=left asker start to=::ffff:10.0.0.100 via=resolve count=20 gid_step=1 \
			timeout=100000 &&
		query_finds "source=$from_sa" 1 0 && asker_netns=right asker ask to=10.0.0.1 &&
		has_fields "$said" wire=2 &&
		asker finish && matches "$said" '(^|[^0-9])12 -EBUSY'
}

# Soliciting the 4,000 dead neighbours would take a minute. The live neighbours need soliciting too,
# and must not wait behind them.
dead_neighbours_wait_apart() {
	ip -n left route add 10.7.0.0/16 dev veth_l0 && defer ip -n left route delete 10.7.0.0/16 &&
		ip -n right neighbour flush all &&
		asker_netns=left asker start to=::ffff:10.7.0.1 via=resolve count=4000 gid_step=1 \
			timeout=200000 &&
		asker_netns=right asker ask to=10.0.0.1 && has_fields "$said" "source=$from_neighbour" &&
		asker_netns=left asker ask to=10.0.0.2 && has_fields "$said" "source=$from_neighbour" &&
		path_counter_is path_waiting -ge 1000 && asker cancel && asker finish
}

# A new route invalidates only the cached paths within its prefix.
other_routes_change() {
	local n

	fill 20 || return
	for n in {0..199}; do echo "route add 64.0.$n.0/24 via 10.0.0.2"; done >"$TMP/routes"
	echo 'route add 10.9.0.7/32 via 10.0.0.2' >>"$TMP/routes"
	ip -n left -batch "$TMP/routes" &&
		asker_netns=left asker_says -EAGAIN ask to=10.9.0.7 via=lookup &&
		asker_netns=left asker ask to=10.9.0.8 via=lookup && has_fields "$said" "source=$from_cache"
}

# The veth pair disappears only when nothing holds a reference to its namespace.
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

path_scenario "a namespace's paths are charged to its cgroup" memory_is_charged
path_scenario "a namespace sees its own counters" counters_are_apart
path_scenario "it evicts and flushes only its own" cache_is_shared
path_scenario "its queries leave room for the host's and another's" waiters_are_shared
path_scenario "a route takes only the paths in its prefix" other_routes_change
path_scenario "a deleted namespace goes, even with echo on" deleted_with_echo
path_scenario "its dead neighbours hold up no live one" dead_neighbours_wait_apart
