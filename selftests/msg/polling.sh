#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a lane polls exactly when the settings of the module, its node and its clients say so,
# and that polling starves no other thread, even when its CPU goes offline.
# Set-up: two nodes on softib, and on rxe for the scenarios with one CPU.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# start_with NODE-ARGUMENT CLIENT-ARGUMENT: starts both nodes and their clients, and opens the
# channel c.
start_with() {
	local node

	for node in "$a" "$b"; do
		ulp node "$node" "addrs=${address[$node]}" "${netns_fd[$node]:+netns=${netns_fd[$node]}}" "$1"
		ulp client "$node" "node=$node" "$2"
	done
	channel c
}

ping_pong() { ulp start c kind=request len=8 parallel=1 "count=$1" && ulp_wait c idle=1; }

# has_polled_since HITS: after some traffic, the counter poll_hits is above HITS.
has_polled_since() { ping_pong 100 && (($(counter poll_hits) > $1)); }

# polls NODE-ARGUMENT CLIENT-ARGUMENT
polls() {
	start_with "$@"
	await has_polled_since "$(counter poll_hits)"
	audit_whole c
}

# never_polls NODE-ARGUMENT CLIENT-ARGUMENT: a client's hint takes effect only soon after its
# channel opens, so the first traffic is not counted.
never_polls() {
	start_with "$@"
	ping_pong 200
	not has_polled_since "$(counter poll_hits)"
	audit_whole c
}

set_second_cpu() { echo "$1" >/sys/devices/system/cpu/cpu1/online; }

# on_one_cpu NODE-ARGUMENT: rxe's own threads produce the completions, and need the one CPU on which
# the lanes poll.
on_one_cpu() {
	start_with "$1" ''
	ping_pong 50
	set_second_cpu 0
	trap 'set_second_cpu 1' EXIT
	ping_pong 200
	exchange_messages c
}

must transport_up rxe
must transport_up softib
must load_module ferry_check
# With so long a polling time, completions count as dense however slow this machine is.
must ferry set poll_us 100000

scenario "dense completions are polled for" polls '' ''
scenario "but not by a node that is set to interrupts, whatever its client asks" \
	never_polls poll=interrupt poll=busy
scenario "nor if the clients ask for interrupts" never_polls '' poll=interrupt
with_setting poll_mode interrupt scenario "nor if the module is set so" never_polls '' ''
with_setting poll_mode 1 scenario "a node's own mode comes before the module's" polls poll=adaptive ''
with_setting poll_us 1 scenario "sparse completions are not polled for" never_polls '' ''
with_setting poll_us 1 scenario "unless a client asks for busy polling" polls '' poll=busy

transport_use rxe
scenario "adaptive polling goes on when its CPU goes offline, and starves nobody" on_one_cpu ''
scenario "nor does busy polling" on_one_cpu poll=busy
