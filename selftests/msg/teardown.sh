#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Removing a device, or unloading, ends in every state and leaves nothing behind.
# kernels: debug
# kmemleak: on
# timeout: 1200

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

# Prints how many of each RDMA resource there are, over all devices.
resources() {
	rdma resource show | awk '{ for (i = 3; i < NF; i += 2) sum[$i] += $(i + 1) }
		END { print "pd", sum["pd"], "cq", sum["cq"], "qp", sum["qp"], "mr", sum["mr"],
			"cm_id", sum["cm_id"] }'
}

# enter idle|connecting|busy ROUND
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
		busy c
		end_advances c.0 5
		;;
	esac
}

# A channel that was open loses nothing, and goes on when the device is back.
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
	await prints "$unused" resources
}

unload() {
	enter "$@"
	rmmod ferry_check rdma_ferry
	await prints "$unused" resources
	modprobe ferry_check
}

# rounds FUNCTION STATE: takes the wires in turn.
rounds() {
	local round

	for ((round = 0; round < rounds_per_state; round++)); do
		wire_use "${wires[round % ${#wires[@]}]}"
		echo "round $round, on $wire"
		"$1" "$2" "$round"
	done
}

# Neither the old lane nor the attempts at a new one get an answer.
without_peer() {
	enter busy
	wire_cut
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
	wire_heal
	device_present "$a" 1
}

for name in rxe siw softib; do must wire_up "$name"; done
# siw connects with a blocking call, which only TCP can end: by default after two minutes.
syn_retries=/proc/sys/net/ipv4/tcp_syn_retries
defer eval "echo $(<$syn_retries) >$syn_retries"
echo 1 >$syn_retries
unused=$(resources)
must load_module ferry_check
# One for each wire, or over 100 in all.
rounds_per_state=3
[ -z "${FERRY_THOROUGH:-}" ] || rounds_per_state=17

for state in idle connecting busy; do
	scenario "a device is removed $rounds_per_state times while $state" rounds remove_device "$state"
	scenario "the module is unloaded $rounds_per_state times while $state" rounds unload "$state"
done
for name in "${wires[@]}"; do
	wire_use "$name"
	scenario "$wire: removing a device does not wait for a dead peer" remove_device_without_peer
	scenario "$wire: unloading does not wait for a dead peer" unload_without_peer
done
check "nothing is left in rdma res" await prints "$unused" resources
