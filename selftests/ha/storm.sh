#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A node that is busy does not pass for one that does not listen.
# kernels: stock

# shellcheck source=selftests/ha/lib.sh
. "$(dirname "$0")/lib.sh"

requests_are_held() { holds "$(</sys/kernel/debug/softib/softib1/stalled_mads) >= $1"; }

# The requests arrive in one burst, of more than the listener's backlog of 64.
storm() {
	local n held count=100

	ports b ib0
	node_up b
	ulp listen s client=b window=8192 depth=1
	read -r held </sys/kernel/debug/softib/softib1/stalled_mads
	for ((n = 0; n < count; n++)); do
		ulp "node n$n addrs=${rail_address[a ib0]}; client n$n node=n$n"
	done
	stall stall_cm a ib0
	for ((n = 0; n < count; n++)); do
		ulp connect "c$n" service=s "client=n$n" "to=${address[b]}" window=8192 depth=1 timeout_ms=600000
	done
	await requests_are_held $((held + count))
	heal
	for ((n = 0; n < count; n++)); do ulp_wait "c$n" connected=1; done
}

must rails_up
must load_module ferry_check
must patience 10000

trial "100 nodes that connect at once all get through" storm
