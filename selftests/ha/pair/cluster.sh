#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Two machines: one is paused, upgraded, given other keys, impersonated and killed.
# guests: 2
# kernels: stock
# timeout: 600

# shellcheck source=selftests/ha/pair/lib.sh
. "$(dirname "$0")/lib.sh"

both() { on a "$@" && on b "$@"; }

# patient GUEST: it loses no lane or peer just because the host is busy.
patient() {
	on "$1" eval 'ferry set lane_timeout_ms 2000 && ferry set peer_silence_ms 20000 &&
		ferry set peer_timeout_ms 600000'
}

link_is_cut() {
	on b tc qdisc add dev eth0 root netem
	nodes_up
	two_busy_lanes
	on b tc qdisc change dev eth0 root netem loss 100%
	await lanes_are 1 a state=up channels=2 to=10.0.1.2
	flows c d
	on b tc qdisc change dev eth0 root netem
	settle c d
}

is_paused() {
	local incarnation

	on a ferry set peer_silence_ms default
	nodes_up
	two_busy_lanes
	watch_b w
	end_read w
	incarnation=${end[peer_incarnation]}
	guest_signal b STOP
	ulp_wait w died=1
	patient a
	guest_signal b CONT
	ulp_wait w returned=1
	flows c d
	settle c d
	end_is w joined=1 restarted=0 left=0 "peer_incarnation=$incarnation"
	for guest in a b; do matches "$(ferry_at "$guest" peer list)" $'^[^\n]* presence alive [^\n]*$'; done
}

# reload GUEST VERSION: its module comes back, and speaks up to that version.
reload() {
	on "$1" eval 'modules_remove && modules_load'
	on "$1" ferry set protocol_version_max "$2"
	patient "$1"
	node_up "$1"
}

# talks CHANNEL VERSION LANES: opens it, and leaves it under load.
talks() {
	channel "$1"
	load "$1"
	flows "$1"
	await speaks "$2" "$3"
}

speaks() { matches "$(ferry_at a peer list)" "version $1 presence alive .*lanes-up $2 "; }

# Each end's node goes while it is busy. Whatever it had sent is accounted for at the other.
rolling_upgrade() {
	both ferry set protocol_version_max 1
	nodes_up
	talks c 1 1

	reload a 2
	ulp_wait c.0 disconnected=1 idle=1
	talks d 1 1
	watch_b w

	reload b 2
	ulp_wait d disconnected=1 idle=1
	talks e 2 2
	ulp_wait w restarted=1
	end_is w died=0
	settle e
}

no_common_version() {
	on a ferry set protocol_version_min 2
	on b ferry set protocol_version_max 1
	nodes_up
	ulp listen c client=b
	connect_fails EPROTONOSUPPORT c
}

# keys GUEST [DIGIT...]: each key is one digit, repeated.
keys() {
	local digit lines=()

	for digit in "${@:2}"; do lines+=("$(printf "$digit%.0s" {1..64})"); done
	on "$1" eval "printf '%s\n' ${lines[*]} | ferry key load /dev/stdin"
}

# keys_differ DIGIT-OF-A DIGIT-OF-B: either may be empty, for no key.
keys_differ() {
	both ferry key clear
	[ -z "$1" ] || keys a "$1"
	[ -z "$2" ] || keys b "$2"
	nodes_up
	ulp listen c client=b
	connect_fails EKEYREJECTED c
	on b ulp_fails ETIME wait c.0 seconds=0
	fails_saying 'cannot ping 10.0.0.2: .*key' ferry_at a ping 10.0.0.2
}

keys_rotate() {
	local step

	keys a 1
	keys b 1
	nodes_up
	two_busy_lanes
	for step in "a 1 2" "b 2 1" "a 2" "b 2"; do
		# shellcheck disable=SC2086
		keys $step
		ulp reconnect c
		flows c d
	done

	# A peer that has only a key that was withdrawn is shut out.
	keys b 3
	await lanes_are 0 b 'state=@(up|probation)'
	keys a 3
	flows c d
	settle c d
}

# A node in b's guest gets the ID of a, by having its host name and its node's name.
id_is_claimed() {
	nodes_up
	two_busy_lanes
	end_read c.0
	local id=${end[peer_id]} incarnation=${end[peer_incarnation]}

	on b eval 'echo a >/proc/sys/kernel/hostname'
	on b ulp "node a addrs=10.0.1.2 port=1234; client twin node=a"
	on b eval 'echo b >/proc/sys/kernel/hostname'
	on b ulp "listen twin client=b; connect twin client=twin to=10.0.1.2"
	ulp_wait twin.0 connected=1
	end_is twin.0 "peer_id=$id"
	not equal "${end[peer_incarnation]}" "$incarnation"
	flows c d
	on b ulp destroy a
	flows c d
	settle c d
}

is_killed() {
	local id

	on a ferry set peer_silence_ms default
	on a ferry set peer_timeout_ms 6000
	nodes_up
	two_busy_lanes
	watch_b w
	# A message that has arrived and was not taken is sure to be in doubt.
	ulp set c.0 on=recv do=stall
	ulp_wait c.0 actions=1
	guest_kill b
	guest_start b
	ulp_wait w died=1
	end_read w
	id=${end[peer_id]}
	for name in c d; do
		ulp_wait "$name" disconnected=1 idle=1
		end_is "$name" error=ETIMEDOUT violations=0
		holds "${end[accepted]} == ${end[delivered]} + ${end[not_delivered]} + ${end[unknown]}"
		holds "${end[failed]} > 0"
	done
	end_read c
	holds "${end[unknown]} > 0"

	patient a
	guest_answer b
	patient b
	node_up b
	channel e
	ulp_wait w restarted=1
	end_is w joined=1 returned=0 left=0 "peer_id=$id"
	lanes_up 2
	converse e
}

for guest in a b; do guest_start "$guest"; done
for guest in a b; do must guest_answer "$guest" && must patient "$guest"; done

scenario "a link between two machines loses everything" link_is_cut
scenario "a machine that was paused returns, with nothing lost or repeated" is_paused
scenario "a node that claims another's ID leaves its session alone" id_is_claimed
scenario "the machines go from version 1 to 2, one at a time" rolling_upgrade
scenario "nodes with no version in common do not connect" no_common_version
must both eval 'ferry set protocol_version_min default && ferry set protocol_version_max default'
scenario "a caller with the wrong key is refused" keys_differ 1 2
scenario "so is one with no key" keys_differ '' 2
scenario "a caller with a key refuses a node that has none" keys_differ 1 ''
scenario "keys are rotated under load" keys_rotate
must both ferry key clear
scenario "a machine is killed, and boots again" is_killed
for guest in a b; do check "guest $guest ends with no fault" guest_stop "$guest"; done
