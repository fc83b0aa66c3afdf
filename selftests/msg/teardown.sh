#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that removing a device or unloading the module completes, and leaves no RDMA resource or
# memory behind, whether a channel is idle, connecting or busy. Neither waits for a dead peer.
# Set-up: two nodes on each of rxe, siw and softib.
#
# kernels: debug
# kmemleak: on
# timeout: 1200

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# enter idle|connecting|busy ROUND: starts the nodes, and brings the channel c into that state.
enter() {
	nodes_up
	case $1 in
	idle)
		channel c
		ulp export c
		end_run c kind=request len=8 bulk=100
		;;
	connecting)
		ulp "listen c client=$b; connect c client=$a to=${address[$b]}"
		# Each round stops at another point of the handshake.
		pause "0.00$(($2 % 10))"
		;;
	busy)
		channel c
		start_traffic c
		end_advances c.0 5
		;;
	esac
}

# remove_device STATE ROUND: a channel that was open loses nothing, and goes on when the device is
# back.
remove_device() {
	local node=$a

	(($2 % 2)) || node=$b
	enter "$@"
	device_present "$node" 0
	device_present "$node" 1
	if [ "$1" != connecting ]; then
		ulp "stop c; stop c.0"
		ulp_wait c idle=1
		end_run c kind=request len=8 bulk=100
		audit_whole c
	fi
	ulp reset
	await prints "$unused" rdma_resources
}

unload() {
	enter "$@"
	rmmod ferry_check rdma_ferry
	await prints "$unused" rdma_resources
	modprobe ferry_check
}

# rounds FUNCTION STATE: repeats the function, on each transport in turn from the index `first`.
rounds() {
	local round

	for ((round = 0; round < rounds_per_state; round++)); do
		transport_use "${transports[(first + round) % ${#transports[@]}]}"
		echo "round $round, on $transport"
		"$1" "$2" "$round"
	done
}

# without_peer COMMAND...: the command ends promptly, although neither the old lane nor the attempts
# at a new lane get an answer.
without_peer() {
	enter busy
	transport_cut
	ulp "reconnect c; connect d service=c client=$a to=${address[$b]} traffic_class=32"
	pause 0.3
	SECONDS=0
	"$@"
	holds "$SECONDS < 30 * $FERRY_SLOWDOWN"
}

unload_without_peer() {
	without_peer rmmod ferry_check rdma_ferry
	modprobe ferry_check
}

remove_device_without_peer() {
	without_peer device_present "$a" 0
	transport_heal
	device_present "$a" 1
}

for name in rxe siw softib; do must transport_up "$name"; done
# siw connects with a blocking call, which only TCP can end: by default after two minutes.
syn_retries=/proc/sys/net/ipv4/tcp_syn_retries
defer eval "echo $(<$syn_retries) >$syn_retries"
echo 1 >$syn_retries
unused=$(rdma_resources)
must load_module ferry_check
# By default each state has two of the three transports for removal, and another two for unloading.
# The long form has over 100 rounds in all.
rounds_per_state=2 first=0
[ -z "${FERRY_THOROUGH:-}" ] || rounds_per_state=17

for state in idle connecting busy; do
	scenario "a device is removed $rounds_per_state times while $state" rounds remove_device "$state"
	first=$((first + 2))
	scenario "the module is unloaded $rounds_per_state times while $state" rounds unload "$state"
	first=$((first + 2))
done
for name in "${transports[@]}"; do
	transport_use "$name"
	scenario "$transport: removing a device does not wait for a dead peer" \
		remove_device_without_peer
	scenario "$transport: unloading does not wait for a dead peer" unload_without_peer
done
check "nothing is left in rdma res" await prints "$unused" rdma_resources
