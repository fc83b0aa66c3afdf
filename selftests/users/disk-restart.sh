#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# I/O on the example disk waits out a restart of its server, unless data could be wrong.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/lib-net.sh
. "$SELFTESTS/lib-net.sh"

disk=/dev/ferrydisk loop=''

attach() { loop=$(losetup --find --show "$TMP/image"); }
detach() { losetup --detach "$loop"; }

# With no shared buffers, large I/O has to wait for its queue's spare ones.
serve() { in_netns right modprobe ferry_disk_server "path=$loop" pool_mib=0 "$@"; }

new_client() { remove_module ferry_disk_client && in_netns left modprobe ferry_disk_client dest=10.0.0.2; }

# reattach [PARAMETER...]: to a client, this is as a reboot of the server.
reattach() { remove_module ferry_disk_server && detach && attach && serve "$@"; }

read_block() { dd if=$disk of=/dev/null bs=4k count=1 iflag=direct status=none; }

# write_block [OPERAND...]. The disk is flushed only on request.
write_block() { dd if=/dev/zero of=$disk bs=4k count=1 oflag=direct status=none "$@"; }

logged() { kernel_log | grep -F "ferry_disk_client: $1"; }

refused() { not read_block && logged "failing all I/O: $1"; }

has_io_in_flight() {
	local reads writes

	read -r reads writes </sys/block/ferrydisk/inflight && ((reads > 0 && writes > 0))
}

# hold LOSS: of all that the client sends.
hold() { netem_set left veth_l0 loss "$1"; }

# Two writers and a reader, whose requests are under way when the server stops.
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
