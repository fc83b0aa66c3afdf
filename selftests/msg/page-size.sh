#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that regions and bulk data work, and cost no lane, on an adapter whose MRs cannot have the
# CPU's page size, and on rxe, which offers smaller pages than it can handle.
# Set-up: two nodes on softib, with a restricted page_size_cap, and then on rxe.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# moves_memory LAYOUT
moves_memory() {
	local size=110000 lanes

	channel c "layout=$1"
	lanes=$(counter lanes_started)
	export_region c.0 size=$size seed=1 "layout=$1"
	end_run c kind=read "key=$key" seed=1 bulk=$size
	end_run c kind=write "key=$key" seed=2 bulk=$((size - 2000)) offset=1999
	ulp verify c.0 seed=1 len=1999
	ulp verify c.0 seed=2 offset=1999 len=$((size - 2000))
	end_run c len=8 bulk=1,4097,$size count=3
	audit_whole c
	prints "$lanes" counter lanes_started
}

must transport_up softib
page=$(getconf PAGESIZE)
# The adapters offer twice the CPU's page size, and a tiny and a huge size that Ferry should not
# choose.
echo $((512 | 2 * page | 512 * page)) >/sys/module/softib/parameters/page_size_cap
for ca in 1 2; do must softib_present $ca 0 && must softib_present $ca 1; done
must await_subnet 0
must load_module ferry_check

for layout in pages shifted ragged; do
	between_nodes "memory of the layout '$layout' is lent" moves_memory $layout
done

must transport_up rxe
between_nodes "on rxe, pieces of 4 KiB arrive whatever the CPU's pages are" moves_memory blocks
