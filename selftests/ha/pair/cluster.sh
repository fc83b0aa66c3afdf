#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Two machines: one is admitted, paused, upgraded, given other keys, impersonated and killed.
# guests: 2
# kernels: stock
# timeout: 600

# shellcheck source=selftests/ha/pair/lib.sh
. "$(dirname "$0")/lib.sh"

both() { on a "$@" && on b "$@"; }

# patient GUEST: it loses no lane or peer just because the host is busy.
patient() {
	on "$1" eval 'ferry set peer_silence_ms 20000 && ferry set lane_timeout_ms 2000 &&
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
	for guest in a b; do matches "$(rows ferry_at "$guest" peer list)" $'^[^\n]* presence alive [^\n]*$'; done
}

# refuse_each_other ERRNO: whichever of them calls.
refuse_each_other() {
	ulp "listen forth client=b; listen back client=a"
	connect_fails "$1" forth
	on b ulp connect back client=b "to=${address[a]}"
	on b end_fails back "$1"
}

closed_by_default() {
	local guest other=b

	nodes_up
	refuse_each_other EPERM
	for guest in a b; do
		fails_saying "cannot ping .*'ferry key load' or 'ferry admit set'" \
			ferry_at $guest ping "${address[$other]}"
		fails_saying "admits no other: run 'ferry key load FILE', .*'ferry admit set --any'" \
			ferry_at $guest doctor "${address[$other]}"
		other=a
	done
}

one_is_open() {
	on a ferry admit set --any
	nodes_up
	refuse_each_other EPERM
	fails_saying "10.0.0.2 does not admit this machine.*'ferry admit set --any'" \
		ferry_at a doctor 10.0.0.2
}

admit() { on "$1" ferry admit set "${@:2}"; }

# opened_by FUNCTION ARGUMENT...: it gets each guest in turn, when that is closed.
opened_by() {
	both eval 'ferry admit clear && ferry key clear'
	"$1" a "${@:2}"
	"$1" b "${@:2}"
	nodes_up
	channel c
	converse c
}

# reload GUEST MODULE ULP: each is `old` for the previous release's, or `new` for this tree's.
reload() {
	local -A from=([old]=$release [new]='')

	on "$1" eval "modules_remove && modules_load ${from[$2]@Q} ${from[$3]@Q}"
	patient "$1"
}

# talks CHANNEL: opens it, and leaves it under load.
talks() {
	channel "$1"
	load "$1"
	flows "$1"
	await matches_peer 'presence alive .* version 2 .*lanes-up 2 '
}

matches_peer() { matches "$(rows ferry_at a peer list)" "$1"; }

# Today's tool refuses the value, so the kernel's own netlink client sets it.
# shellcheck disable=SC2016 # FERRY_LINUX is the guest's.
hold_to_version_1() {
	on "$1" eval 'python3 -B "$FERRY_LINUX/tools/net/ynl/pyynl/cli.py" --no-schema --do setting-set' \
		'--spec "$SELFTESTS/../Documentation/netlink/specs/ferry.yaml"' \
		--json \''{"name": "protocol_version_max", "value": 1}'\'
}

# b has been upgraded, but for its ULP. a follows while it is busy.
rolling_upgrade() {
	reload a old old
	reload b new old
	nodes_up
	ulp listen closed client=b
	connect_fails EPERM closed

	admit b --any
	hold_to_version_1 a
	refuse_each_other EPROTONOSUPPORT
	fails_saying 'error +version +the versions differ: .*upgrade the older node' ferry_at b doctor 10.0.0.1
	on a ferry set protocol_version_max default

	talks c
	keys a 1
	keys b 1
	# The end that asks for a new lane dials it.
	ulp reconnect c.0
	flows c
	settle c

	load c
	flows c
	on b ulp watch w client=b "to=${address[a]}"
	on b ulp_wait w joined=1
	reload a new new
	keys a 1
	node_up a
	ulp_wait c.0 disconnected=1 idle=1
	talks d
	on b ulp_wait w restarted=1
	on b end_is w died=0
	settle d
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

doctor_says() { matches "$(ferry_at "$1" doctor)" "$2"; }

# A node in b's guest gets the ID of a, by having its host name and its node's name.
id_is_claimed() {
	nodes_up
	two_busy_lanes
	not doctor_says b 'the same ID'
	end_read c.0
	local id=${end[peer_id]} incarnation=${end[peer_incarnation]}

	on b eval 'echo a >/proc/sys/kernel/hostname'
	on b ulp "node a addrs=10.0.1.2 port=1234; client twin node=a"
	on b eval 'echo b >/proc/sys/kernel/hostname'
	on b ulp "listen twin client=b; connect twin client=twin to=10.0.1.2"
	ulp_wait twin.0 connected=1
	end_is twin.0 "peer_id=$id"
	not equal "${end[peer_incarnation]}" "$incarnation"
	await doctor_says b 'warning +node .* the same ID as another'
	matches "$(on b kernel_log)" "the node at 10.0.1.2 has the same ID as another"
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
	admit b --any
	node_up b
	channel e
	ulp_wait w restarted=1
	end_is w joined=1 returned=0 left=0 "peer_id=$id"
	lanes_up 2
	converse e
}

release=$("$SELFTESTS/ha/pair/build-release" "$FERRY_KERNEL")
must matches $? '^[04]$'
for guest in a b; do guest_start "$guest"; done
for guest in a b; do must guest_answer "$guest" && must patient "$guest"; done

scenario "by default each refuses the other, and names the remedy" closed_by_default
scenario "opening one of them is not enough" one_is_open
scenario "a rule opens a machine" opened_by admit --subnet 10.0.0.0/23
scenario "so does a key" opened_by keys 1
scenario "and so does --any" opened_by admit --any

scenario "a link between two machines loses everything" link_is_cut
scenario "a machine that was paused returns, with nothing lost or repeated" is_paused
scenario "a node that claims another's ID leaves its session alone" id_is_claimed
scenario "a caller with the wrong key is refused" keys_differ 1 2
scenario "so is one with no key" keys_differ '' 2
scenario "a caller with a key refuses a node that has none" keys_differ 1 ''
scenario "keys are rotated under load" keys_rotate
must both ferry key clear
scenario "a machine is killed, and boots again" is_killed

title="the previous release and this one talk, and are upgraded one at a time"
if [ -n "$release" ]; then
	scenario "$title" rolling_upgrade
else
	skip "$title" "the tree has no git history from which to build that release"
fi
for guest in a b; do check "guest $guest ends with no fault" guest_stop "$guest"; done
