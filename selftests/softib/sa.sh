#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that softib counts, drops, holds, delays and alters the MADs between an adapter and the SA,
# and passes on the SA's Reports. The tests of the path service rely on these controls.
# Set-up: three adapters under OpenSM, with saquery as the client. Ferry is not loaded.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"

path_attribute=0x35

ask() { sa_path 1 2 "$@"; }
ask_in_vain() { not ask -t 200; }

counts_by_kind() {
	sa_reset
	ask && saquery -C softib1 -t 5000 ClassPortInfo &&
		saquery -C softib1 -t 5000 MCMR || return
	equal "$(sa_count 1) $(sa_count 1 path_tables) $(sa_count 1 path_gets)" "1 1 0" &&
		softib_is 1 sa_class_port_info_requests -ge 1 &&
		softib_is 1 sa_mcmember_requests = 1 && softib_is 2 sa_path_requests = 0
}

# with_fault STREAM COMMAND...: runs the command with the stream's faults limited to PathRecords.
with_fault() {
	defer sa_faults_clear
	sa_reset
	sa_fault 1 "$1" attribute $path_attribute && "${@:2}"
}

drops_requests() {
	sa_fault 1 requests skip 1 && sa_fault 1 requests drop 1000 || return
	ask && ask_in_vain && equal "$(sa_count 1)" 1 &&
		softib_is 1 faults/requests/drop -lt 1000 && sa_path 2 1 &&
		saquery -C softib1 -t 5000 ClassPortInfo
}

drops_replies() {
	sa_fault 1 replies drop 1000 && ask_in_vain &&
		await softib_is 1 faults/replies/matched -ge 1 && softib_is 1 sa_path_requests -ge 1
}

# holds_mads STREAM COUNT: a held MAD blocks its query until it is released. Meanwhile COUNT
# requests are counted.
holds_mads() {
	local asker

	sa_fault 1 "$1" hold 1
	ask -t 60000 &
	asker=$!
	await softib_is 1 "faults/$1/held" -ge 1 && equal "$(sa_count 1)" "$2" &&
		not process_ended $asker && sa_fault 1 "$1" hold 0 && wait $asker &&
		await softib_is 1 "faults/$1/held" = 0
}

delays_requests() {
	local began=${EPOCHREALTIME/./}

	sa_fault 1 requests delay_ms 2000 && ask -t 60000 &&
		[ $((${EPOCHREALTIME/./} - began)) -ge 1990000 ]
}

alters_status() { sa_fault 1 replies status 0x100 && not ask && sa_fault 1 replies status 0 && ask; }

loses_all_in_a_black_hole() {
	defer softib_faults_clear
	softib_set 1 blackhole 1 && ask_in_vain && softib_active 1 &&
		softib_set 1 blackhole 0 && ask
}

waits_for_a_paused_sm() {
	local asker

	sa_reset
	sm_pause 0 || return
	ask -t 60000 &
	asker=$!
	await softib_is 1 sa_requests -ge 1 && not process_ended $asker
	sm_resume 0 && wait $asker
}

# heard TRAP GID: the subscriber has printed that line.
heard() { grep -qx "$*" "$TMP/reports"; }

subscribes() {
	local umad

	umad=$(grep -lx softib1 /sys/class/infiniband_mad/umad*/ibdev) && umad=${umad%/ibdev} || return
	softib_subscriber "/dev/infiniband/${umad##*/}" "$(softib_sm_lid 1)" >"$TMP/reports" &
	defer stop_process $!
	await heard subscribed && softib_is 1 sa_subscribes = 1 && softib_is 1 sa_inform_requests = 1
}

reports_a_lost_port() {
	softib_plug 2 0 && await heard 65 "$(softib_gid 2)" &&
		softib_is 1 sa_reports -ge 1 && await softib_is 1 sa_report_responses -ge 1
}

holds_a_report() {
	sa_fault 1 reports hold 1 && softib_plug 2 1 &&
		await softib_is 1 faults/reports/held -ge 1 && not heard 64 "$(softib_gid 2)" &&
		sa_faults_clear && await heard 64 "$(softib_gid 2)"
}

must softib_up 3
check "a path leads to the adapter's LID" equal "$(sa_path_field dlid 1 2)" "$(softib_lid 2)"
check "requests are counted by adapter and kind" counts_by_kind
check "only the chosen requests are dropped" scoped with_fault requests drops_requests
check "replies are dropped" scoped with_fault replies drops_replies
check "a held request is not counted until released" \
	scoped with_fault requests holds_mads requests 0
check "a held reply arrives when released" scoped with_fault replies holds_mads replies 1
check "requests are delayed" scoped with_fault requests delays_requests
check "the status of a reply is altered" scoped with_fault replies alters_status
check "a black hole loses MADs on an active port" scoped loses_all_in_a_black_hole
check "a paused OpenSM answers when it resumes" waits_for_a_paused_sm
check "a subscription is counted" subscribes
check "a pulled cable is reported as trap 65" reports_a_lost_port
check "a held Report of trap 64 arrives when released" holds_a_report
