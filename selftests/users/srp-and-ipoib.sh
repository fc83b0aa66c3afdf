#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the kernel's unmodified SRP and IPoIB gain from Ferry. Without Ferry, neither can
# reconnect while OpenSM is paused. With a warm cache both can, with no request for a path. SRP also
# recovers when its target's LID changes with no notice.
# Set-up: three softib adapters, with the SRP initiator on adapter 1 and its target on adapter 2.
#
# kernels: stock
# timeout: 600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

srp_config=/sys/kernel/config/target
srp_disk_mib=16
# SRP's default service ID is a node's GUID, but ib_cm reserves the IDs that start as softib's GUIDs
# do.
srp_service=1000000000000001

srp_mkdir() { mkdir "$1" && defer rmdir "$1"; }
srp_link() { ln -s "$1" "$2" && defer rm "$2"; }
srp_hex_guid() { printf '%016x\n' "$(softib_guid "$1")"; }

# srp_serve CA INITIATOR-CA: starts an SRP target that offers a RAM disk to that initiator.
srp_serve() {
	local store=$srp_config/core/rd_mcp_0 port acl

	port=$srp_config/srpt/0xfe80000000000000$(srp_hex_guid "$1")
	srp_target=$1 srp_initiator=$2 srp_group=$port/group
	acl=$srp_group/acls/0x0000000000000000$(srp_hex_guid "$2")

	load_module ib_srpt srpt_service_guid=0x$srp_service && load_module sd_mod &&
		load_module ib_srp reconnect_delay=1 || return
	[ -d $srp_config ] || mount -t configfs none ${srp_config%/*} || return
	srp_mkdir $store && srp_mkdir $store/disk &&
		echo "rd_pages=$((srp_disk_mib * 256))" >$store/disk/control &&
		echo 1 >$store/disk/enable &&
		srp_mkdir $srp_config/srpt && srp_mkdir "$port" && srp_mkdir "$srp_group" &&
		srp_mkdir "$srp_group/lun/lun_0" && srp_link $store/disk "$srp_group/lun/lun_0/disk" &&
		srp_mkdir "$acl" && srp_mkdir "$acl/lun_0" &&
		srp_link "$srp_group/lun/lun_0" "$acl/lun_0/disk" &&
		srp_enable 1 && defer srp_enable 0 && defer srp_logout
}

# srp_enable 0|1: with 0, the target also disconnects its initiator.
srp_enable() { echo "$1" >"$srp_group/enable"; }

srp_add_target() {
	local id=$srp_service gid

	gid=fe80000000000000$(srp_hex_guid "$srp_target")
	echo "id_ext=$id,ioc_guid=$id,service_id=$id,dgid=$gid,pkey=ffff" \
		>"/sys/class/infiniband_srp/srp-softib$srp_initiator-1/add_target"
}

# After a logout, ib_srp forgets the target later than sysfs does. Only this refusal shows that.
srp_is_no_duplicate() { [[ $(srp_add_target 2>&1 | tee "$TMP/login") != *"File exists"* ]]; }

srp_login() { await srp_is_no_duplicate && prints '' cat "$TMP/login" && await srp_disk; }

# Prints the name of the initiator's block device. The pattern matches only disks below softib.
srp_disk() {
	local disks=(/sys/devices/platform/softib/host*/target*/*/block/*)

	[ -b "/dev/${disks[0]##*/}" ] && echo "/dev/${disks[0]##*/}"
}

srp_logged_out() { not compgen -G '/sys/devices/platform/softib/host*'; }

srp_logout() {
	local port

	for port in /sys/devices/platform/softib/host*/port-*/srp_remote_ports/*; do
		[ ! -e "$port" ] || echo 1 >"$port/delete"
	done
	await srp_logged_out
}

# srp_verify MIB: writes blocks of many sizes at random, and reads them back.
srp_verify() {
	local disk

	disk=$(srp_disk) && fio --name=srp --filename="$disk" --size="$1M" --direct=1 \
		--ioengine=libaio --iodepth=16 --rw=randwrite --bsrange=512-256k --randrepeat=0 \
		--verify=crc32c --verify_fatal=1 --verify_state_save=0
}

# With OpenSM's default timeout, SRP spends over a minute on each attempt to reach a stale LID.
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

# logs_anew TEXT COMMAND...: ib_srp logs the text once more, during the command or after it.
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
	sm_pause_scoped 0 && asks_sa 0 logs_anew 'reconnect succeeded' hang_up && srp_verify 1 &&
		srp_logout && asks_sa 0 srp_login && srp_verify 1
}

# Joining the broadcast group needs the SA even with Ferry, so OpenSM is paused after the join.
restart_ipoib_and_pause() {
	local ca

	for ca in 1 2; do ip -n ib$ca link set ib$ca down || return; done
	sa_reset
	for ca in 1 2; do ip -n ib$ca link set ib$ca up && await ipoib_has_carrier $ca || return; done
	sm_pause_scoped 0
}

# A ping fails, and IPoIB's request for a path is queued for the SA.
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

	old=$(softib_lid 2) && sm_move_lid 0 2 77 $timeouts && query_finds "dlid=$old" 1 2 via=lookup &&
		AWAIT_SECONDS=120 logs_anew 'reconnect succeeded' touch_disk && srp_verify 1 &&
		query_finds dlid=77 1 2 via=lookup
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
# When a path is asked for again, Ferry may recheck it with the SA. No ULP here waits for that
# request, but it would be counted.
must ferry set path_recheck_ms 600000
must ferry path warm >/dev/null
check "with Ferry warm, SRP reconnects and logs in while OpenSM is paused" scoped srp_needs_no_sa
check "and a restarted IPoIB carries iperf3, with no request for a path" scoped ipoib_needs_no_sa
must ferry set path_recheck_ms default
check "SRP recovers from a target whose LID changes with no notice" srp_follows_a_new_lid
