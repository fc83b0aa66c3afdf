#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# On RoCE and iWARP, a peer that breaks the protocol loses its lane and harms no other.
# kernels: stock
# timeout: 600

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/lib-net.sh
. "$SELFTESTS/lib-net.sh"
# shellcheck source=selftests/msg/lib-rogue.sh
. "$SELFTESTS/msg/lib-rogue.sh"

# The rogue lives in the initial namespace, so all three nodes share one device.
on_rxe() {
	must add_veth '' veth_rogue 10.2.0.1/24 '' veth_unused 10.2.1.1/24
	must add_rdma '' rxe rxe_rogue veth_rogue
	rogue_suite rxe 10.2.0.1 10.2.0.1 8
}

on_siw() {
	must siw_link 0
	rogue_suite siw 10.1.0.1 10.1.0.2 15 "50 bad lanes leave a rate-limited log" logs_little
}

scoped on_rxe
scoped on_siw
