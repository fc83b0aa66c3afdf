#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves what is particular to Ferry's sockets: when they use TCP, who can reach them, what a user
# and a cgroup may hold, and packets and segments. The cases are in rules.py.
# Set-up: two namespaces joined by two rxe cables and by one without RDMA. The namespace plain has
# no RDMA device, and is joined to an rxe device of left.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"

cgroups=$TMP/cgroups

other_cables_up() {
	add_veth left veth_l8 10.0.8.1/24 right veth_r8 10.0.8.2/24 && add_netns plain &&
		add_veth left veth_l9 10.0.9.1/24 plain veth_p9 10.0.9.2/24 &&
		add_rdma left rxe rxe_l9 veth_l9
}

cgroups_up() {
	mkdir "$cgroups" && mount -t cgroup2 none "$cgroups" && defer umount "$cgroups" &&
		echo +memory >"$cgroups/cgroup.subtree_control"
}

# The kernel asks modprobe for these names when a program uses an unknown protocol or TCP ULP.
is_not_loaded_on_demand() {
	modinfo -F alias rdma_ferry_sock >"$TMP/aliases" && prints '' cat "$TMP/aliases"
}

run_cases() { python3 -B "$SELFTESTS/sockets/rules.py" "$cgroups" >"$TMP/verdicts"; }

check "the module has no alias by which a program could load it" is_not_loaded_on_demand
must sockets_up
must other_cables_up
must cgroups_up
check "the cases run" run_cases
while IFS=$'\t' read -r title verdict; do
	check "$title" equal "$verdict" ok
done <"$TMP/verdicts"
