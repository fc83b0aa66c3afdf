#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that an adapter whose DMA is not coherent never writes part of a cache line of a client's
# memory. Such bulk data is copied, and whole lines are not. A region is refused.
# Set-up: two nodes on softib, which tells the DMA API that it is not coherent. Only arm64 allows that.
#
# kernels: stock
# long: ports

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# copies LAYOUT SIZE BYTES: that many bytes are copied for one message with that much bulk data.
copies() {
	local before

	channel c "layout=$1"
	before=$(counter bytes_bounced)
	end_run c kind=sg len=8 "bulk=$2" count=1
	audit_whole c
	prints $((before + $3)) counter bytes_bounced
}

export_is_refused() {
	channel c
	ulp_fails EOPNOTSUPP export c.0 size=65536
	exchange_messages c
}

[ "$(uname -m)" = aarch64 ] || skip_all "DMA is always coherent on $(uname -m)"
mkdir -p /run/modprobe.d
echo 'options softib coherent=0' >/run/modprobe.d/softib.conf
defer rm /run/modprobe.d/softib.conf
must transport_up softib
must load_module ferry_check

between_nodes "whole lines are not copied" copies pages 262144 0
between_nodes "memory that begins inside a line is" copies shifted 262144 262144
between_nodes "so is memory that ends inside one" copies pages 100001 100001
between_nodes "an export is refused, and messages go on" export_is_refused
