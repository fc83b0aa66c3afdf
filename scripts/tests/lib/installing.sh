# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# For a guest in which Ferry is installed as on a real machine. It sees nothing of build/.

# shellcheck source=selftests/lib/system.sh
. "$top/selftests/lib/system.sh"

release=$(uname -r)
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin

# Replaces /usr/lib/modules with a tree that has none of the checkout's modules, and few enough of
# the kernel's for depmod to be quick.
own_module_tree() {
	modprobe --show-depends -a rdma_ferry_sock rdma_rxe veth |
		awk '$1 == "insmod" && !/updates/ { print $2 }' | sort -u >"$TMP/needed" &&
		mkdir -p "$TMP/modules/$release/kernel" &&
		xargs cp -t "$TMP/modules/$release/kernel" <"$TMP/needed" &&
		touch "$TMP/modules/$release"/modules.{order,builtin,builtin.modinfo} &&
		rm /usr/lib/modules && mv "$TMP/modules" /usr/lib/ && depmod && not modinfo rdma_ferry
}
