#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that I/O on the example disk waits for its server to restart and then completes with the
# right data, and that the disk fails all I/O instead if the server may have another disk or may
# have lost writes.
# Set-up: two namespaces joined by rxe, with a loop device as the server's disk.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"

disk=/dev/ferrydisk loop=''

attach() { loop=$(losetup --find --show "$TMP/image"); }
detach() { losetup --detach "$loop"; }

# serve [PARAMETER...]: starts the server without a shared pool of buffers, so that large I/O has to
# wait for its queue's spare buffers.
serve() { in_netns right modprobe ferry_disk_server "path=$loop" pool_mib=0 "$@"; }

new_client() { remove_module ferry_disk_client && in_netns left modprobe ferry_disk_client dest=10.0.0.2; }

# reattach [PARAMETER...]: restarts the server on a new loop device, which looks like a reboot to
# the client.
reattach() { remove_module ferry_disk_server && detach && attach && serve "$@"; }

read_block() { dd if=$disk of=/dev/null bs=4k count=1 iflag=direct status=none; }

# write_block [DD-OPERAND...]: writes one block, which is flushed only if an operand says so.
write_block() { dd if=/dev/zero of=$disk bs=4k count=1 oflag=direct status=none "$@"; }

logged() { kernel_log | grep -F "ferry_disk_client: $1"; }

refused() { not read_block && logged "failing all I/O: $1"; }

has_io_in_flight() {
	local reads writes

	read -r reads writes </sys/block/ferrydisk/inflight && ((reads > 0 && writes > 0))
}

# hold PERCENT: sets the loss of the packets that the client sends.
hold() { netem_set left veth_l0 loss "$1"; }

# Two writes and a read are in flight when the server stops.
survives_restart() {
	local copiers=() copier stopper

	head -c 3M /dev/urandom >"$TMP/data" &&
		dd "if=$TMP/data" of=$disk bs=1M skip=2 seek=2 oflag=direct status=none && hold 100% || return
	dd "if=$TMP/data" of=$disk bs=1M count=1 oflag=direct,dsync status=none &
	copiers+=($!)
	dd "if=$TMP/data" of=$disk bs=64k skip=16 seek=16 count=16 oflag=direct status=none &
	copiers+=($!)
	dd if=$disk "of=$TMP/read" bs=1M skip=2 count=1 iflag=direct status=none &
	copiers+=($!)
	await has_io_in_flight || return
	remove_module ferry_disk_server &
	stopper=$!
	await logged 'lost the server' && hold 0% && wait $stopper &&
		not process_ended "${copiers[2]}" && serve || return
	for copier in "${copiers[@]}"; do wait "$copier" || return; done
	cmp -n 3M "$TMP/data" "$TMP/image" && cmp -i 2M:0 "$TMP/data" "$TMP/read"
}

refuses_another_serial() { reattach serial=one && refused 'the server has another disk'; }

goes_on_when_flushed() { new_client && write_block conv=fsync && reattach serial=one && read_block; }

stops_when_not_flushed() { write_block && reattach serial=one && refused 'the server may have lost writes'; }

doubts_a_nameless_disk() {
	reattach && new_client && reattach && refused 'the server may have another disk'
}

require losetup
must rxe_pair
must rxe_netem 0
must modprobe loop
must load_module rdma_ferry
must truncate -s 4M "$TMP/image"
must attach
defer detach
defer remove_module ferry_disk_server
defer remove_module ferry_disk_client
must serve
must new_client
check "reads and writes wait out a restart, and their data is right" survives_restart
check "a disk with another serial is refused" refuses_another_serial
check "one that is attached anew serves on, if all was flushed" goes_on_when_flushed
check "but not if a write may have been lost" stops_when_not_flushed
check "nor if it has no serial" doubts_a_nameless_disk
