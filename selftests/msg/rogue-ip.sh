#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that on RoCE and iWARP a peer that breaks the protocol loses its lane, harms no other peer,
# and cannot flood the kernel's log. The cases are in rogue/.
# Set-up: the module ferry_rogue against a Ferry node, first on rxe and then on siw.
#
# kernels: stock
# timeout: 600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/msg/scenarios/rogue.sh"

# ferry_rogue runs in the initial namespace, so the rogue, its target and the bystander share one
# device.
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
