#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the message service keeps its contracts on InfiniBand, and never overflows a queue,
# sends without a credit or uses a wrong key. scenarios/contracts.sh lists the contracts.
# Set-up: two nodes on softib, which refuses the mistakes that rxe and siw forgive.
#
# kernels: debug
# timeout: 900
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

must transport_up softib
must load_module ferry_check
. "$SELFTESTS/msg/scenarios/contracts.sh"

for ca in 1 2; do
	for counter in overflows rc/rnr_naks rc/access_errors; do
		check "softib$ca has counted no $counter" softib_is "$ca" "$counter" = 0
	done
done
