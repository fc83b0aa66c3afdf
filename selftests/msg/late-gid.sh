#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# No CM ID of Ferry's puts its GID entry after the device has gone, however late its thread runs.
# With the argument "control" it shows that rdma_cm lets that happen, with no Ferry loaded:
# the kernel crashes in free_gid_work().
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

counts=/sys/module/ferry_late_gid/parameters

has_no_ids() { [[ $(rdma resource show cm_id) != *"$1"* ]]; }

# bind_id ADDRESS: through rdma_ucm alone. librdmacm would open the device, and so delay its removal.
bind_id() {
	exec python3 - "$1" <<-'EOF'
		import ctypes, os, signal, socket, struct, sys
		CREATE_ID, BIND_IP, RDMA_PS_TCP = 0, 2, 0x106
		cm, made = os.open("/dev/infiniband/rdma_cm", os.O_RDWR), ctypes.c_uint32()
		os.write(cm, struct.pack("IHHQQH6x", CREATE_ID, 24, 4, 0, ctypes.addressof(made), RDMA_PS_TCP))
		local = struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(sys.argv[1]))
		os.write(cm, struct.pack("IHHQ28sI", BIND_IP, 40, 0, 0, local, made.value))
		signal.pause()
	EOF
}

# Removes b's device, while the hook is in place.
remove_late() {
	load_module ferry_late_gid && remove_rdma '' siw_b0 &&
		await not prints 0 cat $counts/delayed && echo 0 >$counts/delay_ms
}

must wire_up siw
if [ "${1:-}" = control ]; then
	must modprobe rdma_ucm
	bind_id "${address[$b]}" &
	defer stop_process $!
	must await not has_no_ids "${address[$b]}"
	must remove_late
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
