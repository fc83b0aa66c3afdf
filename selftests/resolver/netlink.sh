#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the netlink family behaves as its YAML spec says, enforces its permissions, and
# refuses malformed and random requests. The cases are in netlink.py.
# Set-up: three softib adapters under OpenSM, an rxe device, and the kernel's YNL client.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

ynl=${FERRY_LINUX:-}/tools/net/ynl
[ -d "$ynl/pyynl" ] || skip_all "FERRY_LINUX does not name the kernel's source"

must softib_up 3
must add_veth '' veth_a 10.0.0.1/24 '' veth_b 10.0.1.1/24
must add_rdma '' rxe rxe_a veth_a
must ip neighbour add 10.0.0.2 lladdr 02:00:00:00:00:02 dev veth_a
must load_module rdma_ferry

run_cases() {
	PYTHONPATH=$ynl python3 -B "$SELFTESTS/resolver/netlink.py" \
		"$SELFTESTS/../Documentation/netlink/specs/ferry.yaml" >"$TMP/verdicts"
}

check "the kernel's client reads the spec" run_cases
while IFS=$'\t' read -r title verdict; do
	check "$title" equal "$verdict" ok
done <"$TMP/verdicts"
