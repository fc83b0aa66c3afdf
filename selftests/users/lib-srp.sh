# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The kernel's SRP initiator and target on softib. Source this after lib.sh.

srp_config=/sys/kernel/config/target
srp_disk_mib=16
# The default is a node's GUID, and ib_cm reserves service IDs that start like softib's.
srp_service=1000000000000001

srp_mkdir() { mkdir "$1" && defer rmdir "$1"; }
srp_link() { ln -s "$1" "$2" && defer rm "$2"; }
srp_hex_guid() { printf '%016x\n' "$(softib_guid "$1")"; }

# srp_serve CA INITIATOR-CA: offers a disk in memory.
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

srp_login() {
	local id=$srp_service gid

	gid=fe80000000000000$(srp_hex_guid "$srp_target")
	echo "id_ext=$id,ioc_guid=$id,service_id=$id,dgid=$gid,pkey=ffff" \
		>"/sys/class/infiniband_srp/srp-softib$srp_initiator-1/add_target" && await srp_disk
}

# The block device. Only a disk that hangs from softib can match.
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
