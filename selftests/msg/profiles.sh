#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the message service works within the limits of each real driver that softib imitates.
# When an adapter has no MRs, few MRs or PDs, slow MRs or failing mappings, only the affected
# operation or channel fails, and no lane is lost.
# Set-up: two nodes on softib adapters that are replaced for each driver.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# both_count CONTROL: prints the sum of the two adapters.
both_count() { echo $(($(softib_get 1 "$1") + $(softib_get 2 "$1"))); }

# adapters DRIVER [LIMIT=VALUE...]: gives both nodes such adapters, with their error counters at 0.
adapters() {
	local ca counter

	softib_profile 1,2 "$@" || return
	for ca in 1 2; do
		for counter in refused_qps overflows rc/{rnr_naks,access_errors}; do
			softib_set $ca "$counter" 0 || return
		done
	done
}

# The contracts hold on a lane's first queue and on an additional queue.
contracts() {
	local lanes name counter

	channel first layout=ragged
	pinned_channel further 1 pipeline=1
	await prints 4 counter queues
	lanes=$(counter lanes_started)
	for name in first further; do
		ulp start $name.0 len=0,64-112,200,248-264 burst=1
		transfer_bulk $name 1,16385,300000 layout=shifted
		access_region $name
	done
	prints "$lanes" counter lanes_started
	reconnect_during_bulk further
	for counter in overflows rc/{rnr_naks,access_errors}; do
		prints 0 both_count "$counter"
	done
}

# device_refuses NAME: large bulk data ends the new channel NAME, with EIO at both ends.
device_refuses() {
	channel "$1"
	end_run "$1" kind=sg len=8 bulk=70000
	end_is "$1" outcome=NOT_DELIVERED
	end_fails "$1" EIO
	end_fails "$1.0" EIO
	audit "$1"
}

# On an adapter without MRs, data that fits in frames works, and larger data fails with EIO.
no_mrs() {
	local before lanes

	before=$(counter lanes_without_mrs)
	channel c
	lanes=$(counter lanes_started)
	prints $((before + 2)) counter lanes_without_mrs
	matches "$(kernel_log)" 'softib[12].* cannot register memory'
	transfer_bulk c 1,16384
	export_region c.0 size=70000
	end_run c kind=read "key=$key" bulk=70000
	end_is c status=EIO
	end_run c kind=request len=8
	end_is c status=0 disconnected=0
	device_refuses large
	prints "$lanes" counter lanes_started
	audit c
}

# few_pds CA: that adapter has 8 PDs, of which its MAD layer takes one. Each traffic class makes a
# session, which needs another.
few_pds() {
	local class

	ulp listen s "client=$b"
	for class in {1..6}; do
		ulp connect "c$class" service=s "client=$a" "to=${address[$b]}" "traffic_class=$class"
		ulp_wait "c$class" connected=1
	done
	connect_fails EUSERS beyond service=s traffic_class=7
	await softib_is "$1" pds = 7
	# An additional queue would exceed the budget too, so this channel has to work without one.
	ulp connect pinned service=s "client=$a" "to=${address[$b]}" traffic_class=1 cpu=1
	ulp_wait pinned connected=1
	end_run pinned kind=request len=8 bulk=20000 reply_room=20000
	audit_whole pinned s.6
	await softib_is "$1" pds = 7
}

# On hns, Ferry revokes access to memory by freeing the MR. Here an additional queue cannot allocate
# a replacement, because the reserves on the first queue have raised the device's use of MRs above
# what an additional queue may use.
few_mrs() {
	local i lanes

	pinned_channel c 1
	await prints 4 counter queues
	for i in {1..4}; do
		export_region c size=70000
		end_run c.0 kind=write "key=$key" bulk=70000
		end_is c.0 status=0
	done
	for i in {1..6}; do channel "r$i" reserve=1 window=8192 depth=2; done
	await softib_is 1 mrs -gt 72
	lanes=$(counter lanes_started)
	prints 4 counter queues
	ulp close c
	prints 4 counter queues
	prints "$lanes" counter lanes_started
}

# A mapping that fails with ENOMEM (12) is retried, and another errno (121) ends the channel.
cannot_map() {
	local lanes

	channel c
	lanes=$(counter lanes_started)
	# A shortage may pass, so the message waits.
	softib_set 1 fail_map_sg 12
	ulp start c kind=sg len=8 bulk=70000
	ulp_fails ETIME wait c completed=1 seconds=1
	softib_set 1 fail_map_sg 0
	audit_whole c
	softib_set 1 fail_map_sg 121
	device_refuses d
	prints "$lanes" counter lanes_started
}

# mends_lengths LAYOUT: the DMA API gives each entry of a mapping the length of the first.
mends_lengths() {
	softib_set 1 bad_lengths 1
	softib_set 2 bad_lengths 1
	channel c "layout=$1"
	end_run c kind=mixed len=8 bulk=5000,70000,300000 reply_room=70000 count=12
	audit_whole c
}

# Allocating a new lane's MRs takes longer than peer_silence_ms, and must not cost that lane.
slow_mrs() {
	local i lanes allocs ms=40

	for i in {1..10}; do channel "c$i" reserve=1 window=8192 depth=2; done
	lanes=$(counter lanes_started) allocs=$(softib_get 2 mr_allocs)
	softib_set 2 alloc_mr_ms $ms
	ulp reconnect c1
	for i in {1..10}; do ulp start "c$i" kind=request len=8 bulk=20000 reply_room=20000; done
	for i in {1..10}; do ulp_wait "c$i" succeeded=1; done
	await softib_is 2 mr_allocs -gt $((allocs + $(ferry get peer_silence_ms) / ms))
	audit_whole c10
	prints $((lanes + 2)) counter lanes_started
}

# The pages are allocated one by one, so without an MR a read would need up to 256 elements.
reads_into_an_mr() {
	channel c
	softib_set 2 rc/reads 0
	softib_set 2 rc/wide_reads 0
	end_run c kind=sg bulk=1048576
	audit_whole c
	holds "$(softib_get 2 rc/reads) >= 1 && $(softib_get 2 rc/reads) <= 4"
	softib_is 2 rc/wide_reads = 0
}

must transport_up softib
must load_module ferry_check

for driver in "${softib_drivers[@]}"; do
	must adapters "$driver"
	case $driver in
	hns_hip08) between_nodes "$driver: with no MRs, only large bulk data fails, with EIO" no_mrs ;;
	*) between_nodes "$driver: the contracts hold, and no lane is lost" contracts ;;
	esac
	case $driver in
	bnxt_re) check "$driver: no inline size is refused" prints 0 both_count refused_qps ;;
	erdma) between_nodes "$driver: with one element to a read, 1 MiB takes few reads" reads_into_an_mr ;;
	mlx5) between_nodes "$driver: pages are read with no more elements than is fast" reads_into_an_mr ;;
	esac
done

must adapters hns max_mr=128
between_nodes "hns: memory comes back even if its MR cannot be replaced" few_mrs

must adapters softib
with_dma_faults between_nodes "memory that cannot be mapped fails with EIO, and a shortage waits" \
	cannot_map
softib_faults_clear
for layout in shifted ragged; do
	with_dma_faults between_nodes "$layout bus addresses with wrong lengths carry the right bytes" \
		mends_lengths $layout
done
softib_faults_clear
with_setting peer_silence_ms 3000 between_nodes "MRs that are slow to make cost no lane" slow_mrs
softib_faults_clear

for ca in 1 2; do
	must softib_profile $((3 - ca)) softib
	must softib_profile $ca ionic max_pd=8
	between_nodes "softib$ca keeps a quarter of its PDs for others, with EUSERS" few_pds $ca
done
