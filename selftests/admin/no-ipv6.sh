#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that Ferry works on a kernel that was booted without IPv6, whose tables of IPv6 addresses
# and routes do not exist. A GID looks like such an address.
# Set-up: two nodes, with rails of rxe and softib.
#
# kernels: stock
# append: ipv6.disable=1

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# exchanges_on RAIL
exchanges_on() {
	nodes_on "$1"
	channel c
	exchange_messages c
}

# A node looks its own addresses up in the same way when a peer asks whether it has one.
knows_its_addresses() {
	nodes_on ib0
	ulp "listen c client=$a; connect c client=$a to=${address[$a]}"
	channel_wait c
	ulp_fails ENOENT has c addr=fd00::2
}

refuses_ipv6() {
	not ferry_at a resolve fd00::2
	not ferry_at a ping -c 1 --source fd00::1 10.0.0.2
}

[ ! -e /proc/net/if_inet6 ] || skip_all "the kernel was not booted with ipv6.disable=1"
must rails_up
must load_module ferry_check
must relax_timeouts 2000

scenario "a node is reached by its GID" exchanges_on ib0
scenario "and by its IPv4 address" exchanges_on rxe0
scenario "it does not have an IPv6 address" knows_its_addresses
scenario "an IPv6 address is an error" refuses_ipv6
