#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that sockets can be torn down at any moment. Threads race to connect, accept, send,
# receive, shut down and close the same sockets, and to use their segments. Meanwhile the process is
# killed, the module is removed, and the devices and the namespaces go away.
# FERRY_SEEDS="FIRST COUNT" chooses the races that are killed, and FERRY_THOROUGH=1 runs 50 of them.
# A seed fixes each thread's calls, but not their timing.
# Set-up: two namespaces joined by two rxe cables.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"

if [ -n "${FERRY_THOROUGH:-}" ]; then count=50; else count=2; fi
read -r first count <<<"${FERRY_SEEDS:-1 $count}"
: "${count:=1}"

# The race uses all the CPU time that it can get, and would starve this shell.
renice -n -20 $$ >/dev/null

# read_progress: sets `progress` to the race's last report. If the race has ended, it fails in the
# way that makes `await` give up at once.
read_progress() {
	local lines

	! process_ended "$racer" || { cat "$TMP/race.errors" && return 127; }
	mapfile -t lines <"$TMP/race" && ((${#lines[@]})) && read -ra progress <<<"${lines[-1]}"
}

# has_reached CALLS [EACH]: the race has made that many calls, and has had EACH successes in
# receiving from a stream, in receiving a packet, and in using a segment.
has_reached() {
	local each=${2:-0}

	read_progress && holds "${progress[0]} >= $1 &&
		${progress[1]} >= $each && ${progress[2]} >= $each && ${progress[3]} >= $each"
}

# start_race SEED: sets `racer`, and waits until the race has done some of everything.
start_race() {
	echo "seed $1"
	: >"$TMP/race"
	nice -n 20 socket_races race "$1" >>"$TMP/race" 2>"$TMP/race.errors" &
	racer=$!
	defer stop_process "$racer"
	await has_reached 300 5
}

race_goes_on() { read_progress && await has_reached $((progress[0] + 50)); }

kill_race() {
	read_progress && kill -KILL "$racer" && await process_ended "$racer" || return
	wait "$racer"
	equal $? 137
}

has_no_sockets() { in_netns "$1" cat /proc/net/ferry_sockets | prints 1 wc -l; }

module_is_held() { refuses 'in use' rmmod rdma_ferry_sock; }

module_leaves() { await rmmod rdma_ferry_sock && not module_loaded rdma_ferry_sock; }

killed_race() { start_race "$1" && module_is_held && race_goes_on && kill_race; }

survives_kills() {
	local seed

	for ((seed = first; seed < first + count; seed++)); do
		count_connections scoped killed_race $seed &&
			connections_hold 'ferry_connects > 0' || return
	done
	await has_no_sockets left && await has_no_sockets right && module_leaves
}

is_stopped() { [[ $(<"/proc/$1/stat") = *') T '* ]]; }

# The last data cannot arrive while both rails are cut, so the connection outlives its process.
lingering_holds_the_module() {
	local sender

	defer heal
	socket_races linger &
	sender=$!
	defer stop_process $sender
	await is_stopped $sender && cut_rail 0 && cut_rail 1 && kill -CONT $sender &&
		succeeded $sender && module_is_held && heal && module_leaves
}

unload_races_new_sockets() {
	local churner

	socket_races churn >"$TMP/churn" &
	churner=$!
	defer stop_process $churner
	await test -s "$TMP/churn" && module_leaves && succeeded $churner
}

# The process is killed while left has no device, when nothing that it waits for can complete.
survives_device_removal() {
	local rail

	start_race $((first + count)) && remove_rdma left rxe_l0 && race_goes_on &&
		remove_rdma left rxe_l1 && kill_race || return
	for rail in 0 1; do
		in_netns left rdma link add "rxe_l$rail" type rxe netdev "veth_l$rail" &&
			await rdma_active "rxe_l$rail" || return
	done
	module_leaves
}

is_gone() { [ ! -e "$1" ] || ! echo "$1 still exists" >&2; }

# A namespace's name goes at once, whatever holds the namespace. A cable to the initial namespace
# goes only with the namespace itself.
namespaces_disappear() {
	local name

	add_veth '' witness_left 10.9.0.1/24 left witness 10.9.0.2/24 &&
		add_veth '' witness_right 10.9.1.1/24 right witness 10.9.1.2/24 &&
		start_race $((first + count + 1)) && remove_netns left && remove_netns right &&
		race_goes_on && kill_race || return
	for name in net/witness_{left,right} infiniband/rxe_{l,r}{0,1}; do
		await is_gone "/sys/class/$name" || return
	done
	module_leaves
}

# Each part removes the module, so each starts by loading it.
with_module() { load_socket_module && "$@"; }

part() { [[ ! $2 =~ ${FERRY_SCENARIOS:-} ]] || check "$1" scoped with_module "$2"; }

must sockets_up
part "racing sockets hold the module, and are all released by kill -9" survives_kills
part "a connection that outlives its process holds the module until it ends" \
	lingering_holds_the_module
part "the module leaves while sockets are being opened" unload_races_new_sockets
part "the devices are removed under racing sockets" survives_device_removal
part "namespaces that are deleted under racing sockets disappear" namespaces_disappear
