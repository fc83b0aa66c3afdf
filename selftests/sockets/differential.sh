#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a stream behaves as TCP's does. Seeded random sequences of socket calls give the same
# results, errnos and bytes on both protocols, and directed cases pass on both.
# FERRY_SEEDS="FIRST COUNT" chooses the seeds, and FERRY_THOROUGH=1 runs 3,000 of them.
# Set-up: two namespaces joined by two rxe cables.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"

if [ -n "${FERRY_THOROUGH:-}" ]; then count=3000; else count=100; fi
read -r first count <<<"${FERRY_SEEDS:-1 $count}"
: "${count:=1}"

# If this fails, the method depends on timing, and a difference of Ferry's means nothing.
tcp_equals_itself() {
	local seeds=$(((count + 9) / 10))

	over_tcp 1 socket_sequences tcp "$first" $seeds
}

# The oracle's sockets are not Ferry's, so only the subject's show in Ferry's counters.
sequences_equal_tcp() {
	local made='([0-9]+) connections$'

	count_connections says "$made" socket_sequences ferry "$first" "$count" || return
	[ -z "${FERRY_SHOW_STEPS:-}" ] || note "$output"
	matches "$output" "$made" && holds "2 * ${BASH_REMATCH[1]} >= $count" &&
		connections_hold "ferry_connects == ${BASH_REMATCH[1]}" &&
		connections_hold 'tcp_connects + tcp_accepts == 0'
}

passes_on_both() { socket_cases tcp "$1" && over_ferry 1 socket_cases ferry "$1"; }

must sockets_up
check_part "random sequences give the same results on TCP twice" tcp_equals_itself
check_part "$count random sequences give the same results as on TCP" sequences_equal_tcp
mapfile -t cases < <(socket_cases)
must test ${#cases[@]} -gt 0
for name in "${cases[@]}"; do
	[[ ! $name =~ ${FERRY_SCENARIOS:-} ]] || check "as on TCP: $name" passes_on_both "$name"
done
