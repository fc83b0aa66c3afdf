#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The kernel's unmodified SRP and IPoIB wait for the SA without Ferry, and not with it.
# kernels: stock
# timeout: 600

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/../path/lib.sh"
# shellcheck source=selftests/users/lib-srp.sh
. "$SELFTESTS/users/lib-srp.sh"

# At OpenSM's default, SRP spends over a minute on each try at a stale LID.
timeouts=subnet_timeout=14

moves_data_by_rdma() {
	local ca counter

	srp_verify $srp_disk_mib && softib_is 2 rc/reads -gt 0 && softib_is 2 rc/writes -gt 0 &&
		softib_is 2 rc/bytes -ge $((srp_disk_mib << 20)) || return
	for ca in 1 2; do
		for counter in overflows rc/access_errors rc/timeouts; do
			prints 0 softib_get $ca $counter || return
		done
	done
}

times_logged() { kernel_log | grep -c "ib_srp: $1" || :; }

# logs_anew TEXT COMMAND...: ib_srp says that once more, during the command or after it.
logs_anew() {
	local before

	before=$(times_logged "$1") && "${@:2}" && await not prints "$before" times_logged "$1"
}

hang_up() { srp_enable 0 && srp_enable 1; }

srp_waits_for_the_sa() {
	sm_pause 0 && defer sm_resume 0 && logs_anew 'Path record query failed' hang_up &&
		prints 0 times_logged 'reconnect succeeded' && logs_anew 'reconnect succeeded' sm_resume 0
}

srp_needs_no_sa() {
	paused 0 && costs 0 logs_anew 'reconnect succeeded' hang_up && srp_verify 1 &&
		srp_logout && costs 0 srp_login && srp_verify 1
}

# Joining the broadcast group needs the SA, with Ferry too. Its pause begins after that.
restart_ipoib_and_pause() {
	local ca

	for ca in 1 2; do ip -n ib$ca link set ib$ca down || return; done
	sa_reset
	for ca in 1 2; do ip -n ib$ca link set ib$ca up && await ipoib_has_carrier $ca || return; done
	paused 0
}

# Succeeds once a try has failed, and its request is queued for the SA.
ipoib_is_stuck() { not ipoib_reaches 1 2 && [ "$(sa_count '*')" -gt 0 ]; }

ipoib_waits_for_the_sa() {
	restart_ipoib_and_pause && await ipoib_is_stuck && sm_resume 0 && await ipoib_reaches 1 2
}

iperf_listens() { [ -n "$(in_netns ib2 ss -Hltn 'sport = 5201')" ]; }

ipoib_needs_no_sa() {
	restart_ipoib_and_pause && await ipoib_reaches 1 2 || return
	start_in_netns ib2 iperf3 --server --one-off >/dev/null
	await iperf_listens && in_netns ib1 iperf3 --client 192.0.2.3 --bytes 16M --json >"$TMP/iperf" &&
		jq -e '.end.sum_received.bytes > 8e6' "$TMP/iperf" && prints 0 sa_count '*'
}

touch_disk() { dd "if=$(srp_disk)" of=/dev/null bs=4k count=1 iflag=direct || :; }

srp_follows_a_new_lid() {
	local old

	old=$(softib_lid 2) && sm_move_lid 0 2 77 $timeouts && finds "dlid=$old" 1 2 via=lookup &&
		AWAIT_SECONDS=120 logs_anew 'reconnect succeeded' touch_disk && srp_verify 1 &&
		finds dlid=77 1 2 via=lookup
}

require fio iperf3
must softib_up 3 $timeouts
must srp_serve 2 1
must ipoib_up 1
must ipoib_up 2
check "SRP logs in" srp_login
check "fio reads back what it wrote, and neither end breaks a rule of softib's" moves_data_by_rdma
check "without Ferry, SRP cannot reconnect while OpenSM is paused" scoped srp_waits_for_the_sa
check "and a restarted IPoIB reaches nobody" scoped ipoib_waits_for_the_sa

must ferry_up
# Nothing waits for Ferry's checks of a path that is asked for again, but they would be counted.
must ferry set path_recheck_ms 600000
must ferry path warm >/dev/null
check "with Ferry warm, SRP reconnects and logs in while OpenSM is paused" scoped srp_needs_no_sa
check "and a restarted IPoIB carries iperf3, with no request for a path" scoped ipoib_needs_no_sa
must ferry set path_recheck_ms default
check "SRP recovers from a target whose LID changes with no notice" srp_follows_a_new_lid
