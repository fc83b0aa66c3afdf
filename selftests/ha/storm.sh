#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that 100 nodes that connect to one node at the same moment all get through. The listener's
# backlog of 64 overflows, which must not look like a node that does not listen.
# Set-up: softib holds back the connection requests, and then releases them in one burst.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

requests_are_held() { holds "$(</sys/kernel/debug/softib/softib1/stalled_mads) >= $1"; }

# The requests arrive in one burst, of more than the listener's backlog of 64.
storm() {
	local n held count=100

	choose_ports b ib0
	node_up b
	ulp listen s client=b window=8192 depth=1
	read -r held </sys/kernel/debug/softib/softib1/stalled_mads
	for ((n = 0; n < count; n++)); do
		ulp "node n$n addrs=${rail_address[a ib0]}; client n$n node=n$n"
	done
	stall_adapter stall_cm a ib0
	for ((n = 0; n < count; n++)); do
		ulp connect "c$n" service=s "client=n$n" "to=${address[b]}" window=8192 depth=1 timeout_ms=600000
	done
	await requests_are_held $((held + count))
	heal
	for ((n = 0; n < count; n++)); do ulp_wait "c$n" connected=1; done
}

must rails_up
must load_module ferry_check
must relax_timeouts 10000

scenario "100 nodes that connect at once all get through" storm
