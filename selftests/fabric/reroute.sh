#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that messages are neither lost nor repeated while the link between two switches that they
# cross is cut, and OpenSM reroutes.
# Set-up: two nodes on neighbouring switches of a ring, and then of a torus.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"
. "$SELFTESTS/lib/fabric.sh"

# The nodes are on switches 0 and 1, whose link is the only one that is 1X.
rate_is() { equal "$(sa_path_field rate 0 1)" "$1"; }

rides_out_the_cut() {
	channel c
	start_load c
	await_load c
	rate_is 0x82
	softib_change "link $narrow_link 0"
	await rate_is 0x83
	await_load c
	stop_load c
}

on_topology() {
	must fabric_up "$1" 4 "$2" -Q
	transport_use softib
	define_node "$a" "$(softib_gid 0)" softib0
	define_node "$b" "$(softib_gid 1)" softib1
	between_nodes "$1, $2: a channel rides out a cut between switches" rides_out_the_cut
}

must load_module ferry_check
section on_topology ring dfsssp
section on_topology torus-2d torus-2QoS
