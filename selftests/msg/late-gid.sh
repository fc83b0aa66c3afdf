#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# No CM ID of Ferry's puts its GID entry after the device has gone, however late its thread runs.
# With the argument "rping" it shows that rdma_cm lets that happen, with no Ferry loaded. A further
# "protect=0" lets the kernel crash of it.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

counts=/sys/module/ferry_late_gid/parameters

has_no_ids() { [[ $(rdma resource show cm_id) != *"$1"* ]]; }

# remove_late [PARAMETER]: removes b's device, while the hook is in place.
remove_late() {
	load_module ferry_late_gid "$@" && remove_rdma '' siw_b0 &&
		await not prints 0 cat $counts/delayed && echo 0 >$counts/delay_ms
}

must wire_up siw
if [ "${1:-}" = rping ]; then
	must modprobe -a rdma_ucm ib_uverbs
	rping -s -a "${address[$b]}" &>/dev/null &
	defer stop_process $!
	must await not has_no_ids "${address[$b]}"
	must remove_late "${2:-protect=1}"
	check "rdma_cm puts an entry after its device has gone" prints 1 cat $counts/outlived
	exit
fi

must load_module ferry_check
must nodes_up
must channel c
must remove_late
must ulp reset
must remove_module ferry_check
must remove_module rdma_ferry
check "every entry was put before its device had gone" prints 0 cat $counts/outlived
