#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the IOPS of the example disk as a share of those of NVMe over RDMA, under fio, with and
# without a delay on the link.
# Set-up: each disk is backed by a RAM disk, and both use one softib port. The clock counts
# instructions.
#
# kernels: stock
# figures: disk_4k_vs_nvme disk_worst_vs_nvme disk_delayed_vs_nvme
# counted: on
# timeout: 1800

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

address=192.0.2.1
nvmet=/sys/kernel/config/nvmet
declare -A disks=([ferry]=ferrydisk [nvme]=nvme0n1)
# By PATTERN.BYTES.DEPTH: Ferry's rate in thousandths of NVMe's.
declare -A shares=()

has_carrier() { [[ $(ip link show ib0) = *LOWER_UP* ]]; }

# nvme-rdma needs an IP address.
port_up() {
	softib_up 1 && modprobe ib_ipoib && ip link set lo up && link_up '' ib0 $address/24 &&
		await has_carrier
}

# The RAM disks are written once, so that no timed write has to allocate a page.
ram_disks_up() {
	local ram

	load_module brd rd_nr=2 rd_size=16384 || return
	for ram in ram0 ram1; do
		dd if=/dev/zero of=/dev/$ram bs=1M count=16 oflag=direct status=none || return
	done
}

nvme_up() {
	local subsystem=$nvmet/subsystems/bench port=$nvmet/ports/1 pair

	load_module nvmet_rdma && load_module nvme_rdma || return
	[ -d $nvmet ] || mount -t configfs none /sys/kernel/config || return
	mkdir $subsystem $subsystem/namespaces/1 $port &&
		defer rmdir $port $subsystem/namespaces/1 $subsystem &&
		echo 1 >$subsystem/attr_allow_any_host &&
		printf /dev/ram0 >$subsystem/namespaces/1/device_path &&
		echo 1 >$subsystem/namespaces/1/enable || return
	for pair in adrfam=ipv4 trtype=rdma traddr=$address trsvcid=4420; do
		echo "${pair#*=}" >"$port/addr_${pair%=*}" || return
	done
	ln -s $subsystem $port/subsystems/bench && defer rm $port/subsystems/bench &&
		echo transport=rdma,traddr=$address,trsvcid=4420,nqn=bench >/dev/nvme-fabrics &&
		defer eval 'echo 1 >/sys/class/nvme/nvme0/delete_controller' &&
		await test -b /dev/nvme0n1
}

ferry_up() { load_module ferry_disk_server path=/dev/ram1 && load_module ferry_disk_client dest=$address; }

# A disk with one queue may get an I/O scheduler by default, which would slow it down.
no_schedulers() {
	local file

	for file in /sys/block/{nvme0*,ferrydisk}/queue/scheduler; do
		[ ! -e "$file" ] || echo none >"$file" || return
	done
}

# ios_in DELAY-MS BYTES DEPTH: prints a number of I/Os that takes long enough for fio, which counts
# milliseconds, to be accurate to 1%.
ios_in() {
	if (($1 > 0)); then
		echo $(($3 == 1 ? 20 : 160))
	else
		echo $(($2 <= 4096 ? 6000 : $2 <= 65536 ? 1000 : 160))
	fi
}

# job NAME DISK PATTERN BYTES DEPTH IOS: prints a section for fio.
job() {
	printf '%s\n' "[$1]" stonewall "filename=/dev/${disks[$2]}" "rw=rand$3" "bs=$4" "iodepth=$5" \
		"io_size=$(($4 * $6))"
}

# compare PREFIX DELAY-MS CASE...: runs each case, which is PATTERN.BYTES.DEPTH, on both disks, and
# sets `shares`.
compare() {
	local case pattern bytes depth disk name thousandths
	local -A iops=()

	{
		printf '%s\n' '[global]' direct=1 ioengine=libaio norandommap
		for disk in ferry nvme; do
			for pattern in read write; do job warm $disk $pattern 65536 16 64; done
		done
		for case in "${@:3}"; do
			IFS=. read -r pattern bytes depth <<<"$case"
			for disk in ferry nvme; do
				job "$case.$disk" $disk "$pattern" "$bytes" "$depth" "$(ios_in "$2" "$bytes" "$depth")"
			done
		done
	} >"$TMP/jobs"
	softib_set 0 rc/delay_ms "$2" && defer softib_set 0 rc/delay_ms 0 &&
		fio --output-format=json "--output=$TMP/results" "$TMP/jobs" || return
	while read -r name thousandths; do iops[$name]=$thousandths; done < <(
		jq -r '.jobs[] | "\(.jobname) \((.read.iops + .write.iops) * 1000 | round)"' "$TMP/results")

	shares=()
	for case in "${@:3}"; do
		for disk in ferry nvme; do figure "$1.$case.$disk.iops" $((iops[$case.$disk] / 1000)); done
		shares[$case]=$((1000 * iops[$case.ferry] / iops[$case.nvme]))
		note "$1.$case: $(ratio "${shares[$case]}" 1000) of NVMe's rate"
	done
}

report_4k() {
	ranked "${shares[read.4096.16]}" "${shares[write.4096.16]}"
	figure disk_4k_vs_nvme "$(ratio "$least" 1000)"
}

require fio
must port_up
must ram_disks_up
must nvme_up
must ferry_up
must no_schedulers

choose_sizes $((4 << 10)) $((64 << 10)) $((512 << 10))
cases=()
for size in "${sizes[@]}"; do cases+=({read,write}."$size".{1,16}); done

if selected disk_4k_vs_nvme; then
	must scoped compare disk 0 {read,write}.4096.16
	report_4k
fi
if selected disk_worst_vs_nvme; then
	must scoped compare disk 0 "${cases[@]}"
	figure_worst disk_worst_vs_nvme "${shares[@]}"
fi
if selected disk_delayed_vs_nvme; then
	must scoped compare disk.delayed 5 "${cases[@]}"
	figure_worst disk_delayed_vs_nvme "${shares[@]}"
fi
