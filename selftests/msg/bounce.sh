#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that messages and bulk data work with DMA bounce buffers, as in a confidential guest, and
# that a region is refused instead of being served with stale data.
# Set-up: softib and rxe under swiotlb=force. The pool has 4 MiB, of which the receive buffers for
# MADs take 2.5 MiB. That leaves too little for both ends of a 1 MiB transfer.
#
# kernels: stock
# append: swiotlb=2048,1,force ib_core.recv_queue_size=128

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

export_is_refused() {
	nodes_on ib0
	channel c
	ulp_fails EOPNOTSUPP export c.0 size=65536
	ulp_fails EOPNOTSUPP export c size=65536 access=read
	exchange_messages c
}

# carries_bulk_data LAYOUT SIZES
carries_bulk_data() {
	nodes_on ib0
	channel c "layout=$1"
	end_run c kind=mixed len=8-4096 "bulk=$2" reply_room=9000 count=12 parallel=1
	audit_whole c
	softib_is 1 rc/access_errors = 0
}

# rxe copies with the CPU and needs no bounce buffers, so the region can be exported while the
# session has only its rxe lane. The softib lane comes later, and has to refuse that region.
later_lane_refuses() {
	softib_set 1 blackhole 1
	until_healed softib_set 1 blackhole 0
	nodes_on rxe0 ib0
	channel c
	export_region c.0 size=8192 seed=1
	end_run c kind=write "key=$key" seed=2 bulk=8192
	ulp verify c.0 seed=2

	heal
	lanes_up 2
	ferry_at a lane disable --device rxe_l0
	lanes_up 1
	end_run c kind=write "key=$key" seed=3 bulk=8192
	end_is c status=EIO outcome=NOT_DELIVERED disconnected=0
	ulp verify c.0 seed=2
	ulp_fails EOPNOTSUPP export c.0
}

grep -qw 'swiotlb=[0-9,]*force' /proc/cmdline || skip_all "the kernel was not booted with swiotlb=force"
must rails_up
must load_module ferry_check
must relax_timeouts 2000

scenario "an export is refused, and messages go on" export_is_refused
scenario "bulk data in ragged entries arrives" carries_bulk_data ragged 0,1,5000,70000
scenario "so does more than the pool holds" carries_bulk_data pages 0,2100000
scenario "a lane that bounces refuses a region that is older than it" later_lane_refuses
