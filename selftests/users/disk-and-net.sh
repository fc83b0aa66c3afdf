#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that two real ULPs can share a session and survive the loss of each of its lanes. ext4 on
# the example disk sees no I/O error and passes fsck, and TCP on the example network device sees no
# reset, while each lane in turn drops all packets and is restored.
# Set-up: two namespaces joined by two rxe cables, under fio and iperf3.
#
# kernels: stock
# long: on
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"

disk=/dev/ferrydisk

add_device() {
	in_netns "$1" sh -c "echo $2 >/sys/kernel/ferry_net/add" && link_up "$1" ferry0 "$3/24"
}

devices_reach_each_other() {
	add_device left 10.0.0.2 192.0.2.1 && add_device right 10.0.0.1 192.0.2.2 &&
		await in_netns left ping -q -c 1 -W 5 -s 4068 -M 'do' 192.0.2.2
}

disk_appears() {
	local loop

	truncate -s 48M "$TMP/image" && modprobe loop && loop=$(losetup --find --show "$TMP/image") &&
		defer losetup --detach "$loop" && defer remove_module ferry_disk_server &&
		defer remove_module ferry_disk_client &&
		in_netns right modprobe ferry_disk_server "path=$loop" &&
		in_netns left modprobe ferry_disk_client dest=10.0.0.2 &&
		prints $((48 << 11)) cat /sys/block/ferrydisk/size
}

unmount() { ! mountpoint -q "$TMP/mnt" || umount "$TMP/mnt"; }

mounts_ext4() {
	mkfs.ext4 -q -b 4096 -J size=4 -E lazy_itable_init=0,lazy_journal_init=1 -N 256 $disk &&
		mkdir "$TMP/mnt" && mount -t ext4 -o errors=remount-ro $disk "$TMP/mnt" && defer unmount
}

# Each round writes a file of its own at random, and reads it back from the disk.
run_fio() {
	local round=0

	until [ -e "$TMP/stop" ]; do
		fio --name=disk --filename="$TMP/mnt/$((round++ % 4))" --size=4M --direct=1 \
			--ioengine=libaio --iodepth=16 --rw=randwrite --bsrange=4k-256k --randrepeat=0 \
			--fsync=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0 || return
	done
}

iperf_listens() { [ -n "$(in_netns right ss -Hltn 'sport = 5201')" ]; }

start_loads() {
	start_in_netns right iperf3 --server --one-off >"$TMP/iperf-server" 2>&1
	await iperf_listens || return
	start_in_netns left iperf3 --client 192.0.2.2 --bidir --time 0 >"$TMP/iperf" 2>&1
	iperf=$!
	run_fio >"$TMP/fio" 2>&1 &
	fio=$!
	defer fio_ends
}

fio_ends() { : >"$TMP/stop" && wait "$fio" 2>/dev/null; }

# Prints the bytes that the disk has read and written, and that each end has received.
moved() {
	local stat

	read -ra stat </sys/block/ferrydisk/stat && echo $((stat[2] << 9)) $((stat[6] << 9)) \
		"$(received left)" "$(received right)"
}

# received NETNS
# shellcheck disable=SC2016 # The fields are awk's.
received() { in_netns "$1" awk '$1 == "ferry0:" { print $2 }' /proc/self/net/dev; }

# Each of the four counts has grown by more than 1 MiB, which is more than a window holds.
has_moved_since() {
	local now i

	read -ra now < <(moved) && echo "from $* to ${now[*]}" || return
	for i in 1 2 3 4; do ((now[i - 1] > ${!i} + (1 << 20))) || return; done
}

loads_advance() {
	local before

	read -ra before < <(moved) && AWAIT_SECONDS=180 await has_moved_since "${before[@]}"
}

# session_has FILTER: the left node has one session, for which the jq filter is true.
session_has() { in_netns left ferry --json peer list | jq -e "length == 1 and (.[0] | $1)"; }

failovers() { ferry --json stats | jq -e .failovers; }

# lose CABLE PERCENT: sets the packet loss in both directions.
lose() { netem_set left "veth_l$1" loss "$2" && netem_set right "veth_r$1" loss "$2"; }

survives_losing() {
	lose "$1" 100% && await session_has '.lanes_up == 1' && loads_advance &&
		lose "$1" 0% && await session_has '.lanes_up == 2'
}

no_tcp_reset() {
	local netns

	kill -0 "$iperf" || ! cat "$TMP/iperf" || return
	for netns in left right; do
		in_netns $netns nstat -asz TcpOutRsts TcpEstabResets >"$TMP/resets" &&
			prints '0 0' xargs < <(awk '/^Tcp/ { print $2 }' "$TMP/resets") || return
	done
}

no_io_error() { { fio_ends || ! cat "$TMP/fio"; } && not grep -E 'I/O error|EXT4-fs error' <(kernel_log); }

# fsck reads the server's file directly, so that a fault in the client cannot hide itself.
fsck_is_clean() { umount "$TMP/mnt" && e2fsck -fn "$TMP/image" && [ -s "$TMP/fio" ]; }

fails_without_the_server() {
	echo 1 >/sys/module/ferry_disk_client/parameters/reconnect_s &&
		remove_module ferry_disk_server && not dd if=$disk of=/dev/null bs=4k count=1 iflag=direct
}

require fio iperf3 losetup mkfs.ext4
must rxe_pair
must rxe_link 1
for cable in 0 1; do must rxe_netem $cable; done
must load_module ferry_net
check "the largest packet crosses the network device" devices_reach_each_other
check "the disk has the size of the server's file" disk_appears
must mounts_ext4
must start_loads
check "fio and iperf3 run at once" loads_advance
check "over one session with two lanes" \
	await session_has ".channels == $(nproc) + 2 and .lanes_up == 2"
at_first=$(failovers)
check "both go on while the first lane is black-holed" survives_losing 0
check "and while the second one is" survives_losing 1
check "channels have moved" test "$(failovers)" -gt "$at_first"
check "TCP saw no reset" no_tcp_reset
stop_process "$iperf"
check "fio read back all that it wrote, with no I/O error" no_io_error
check "fsck finds nothing" fsck_is_clean
check "without its server the disk fails once its wait is over" fails_without_the_server
