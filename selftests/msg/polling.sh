#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Lanes poll as their node and its clients ask, and starve nobody.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

poll_hits() { ferry stats | awk '$1 == "poll_hits" { print $2 }'; }

# start_with NODE-ARGUMENT CLIENT-ARGUMENT: both nodes, and a channel between them.
start_with() {
	local node

	for node in "$a" "$b"; do
		ulp node "$node" "addrs=${address[$node]}" "${netns_fd[$node]:+netns=${netns_fd[$node]}}" "$1"
		ulp client "$node" "node=$node" "$2"
	done
	channel c
}

ping_pong() { ulp start c kind=request len=8 parallel=1 "count=$1" && ulp_wait c idle=1; }

# has_polled_since HITS
has_polled_since() { ping_pong 100 && (($(poll_hits) > $1)); }

# polls NODE-ARGUMENT CLIENT-ARGUMENT
polls() {
	start_with "$@"
	await has_polled_since "$(poll_hits)"
	audit_whole c
}

# never_polls NODE-ARGUMENT CLIENT-ARGUMENT: a hint takes effect soon after its channel opens.
never_polls() {
	start_with "$@"
	ping_pong 200
	not has_polled_since "$(poll_hits)"
	audit_whole c
}

set_second_cpu() { echo "$1" >/sys/devices/system/cpu/cpu1/online; }

# rxe's own threads make the completions, on the CPU that the lanes poll on.
on_one_cpu() {
	start_with "$1" ''
	ping_pong 50
	set_second_cpu 0
	trap 'set_second_cpu 1' EXIT
	ping_pong 200
	converse c
}

must wire_up rxe
must wire_up softib
must load_module ferry_check
# However slow this machine is, completions count as dense.
must ferry set poll_us 100000

scenario "dense completions are polled for" polls '' ''
scenario "but not by a node that is set to interrupts, whatever its client asks" \
	never_polls poll=interrupt poll=busy
scenario "nor if the clients ask for interrupts" never_polls '' poll=interrupt
with_setting poll_mode interrupt scenario "nor if the module is set so" never_polls '' ''
with_setting poll_mode 1 scenario "a node's own mode comes before the module's" polls poll=adaptive ''
with_setting poll_us 1 scenario "sparse completions are not polled for" never_polls '' ''
with_setting poll_us 1 scenario "unless a client asks for busy polling" polls '' poll=busy

wire_use rxe
scenario "adaptive polling goes on when its CPU goes offline, and starves nobody" on_one_cpu ''
scenario "nor does busy polling" on_one_cpu poll=busy
