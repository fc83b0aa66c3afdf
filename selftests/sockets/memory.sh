#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that failed allocations in the sockets lose no data and leak no memory. A stream
# arrives whole even if no allocation in a softirq succeeds.
# Set-up: two namespaces joined by two rxe cables, with the injectors aimed at rdma_ferry_sock.
# FERRY_THOROUGH=1 sends 1,000 streams.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"
. "$SELFTESTS/lib/allocations.sh"

if [ -n "${FERRY_THOROUGH:-}" ]; then rounds=1000; else rounds=20; fi

# The server appends what each connection brings to $TMP/received.
serve() {
	start_in_netns right ferry run nc -dnlk 7000 >>"$TMP/received" && await listens right 7000
}

# TCP's table of ports allocates atomically too, so the failures begin once the first byte is across.
feed_under_failures() {
	head -c 1 "$TMP/file" && await test -s "$TMP/received" >&2 && fail_allocations 100 &&
		tail -c +2 "$TMP/file"
}

# netcat writes 16 KiB at a time, and so sends bulk data and then a small message.
send_under_failures() { feed_under_failures | run_in left nc -nN 10.0.0.2 7000; }

survives_atomic_failures() {
	defer injectors_set ignore-gfp-wait N
	defer injectors_set probability 0
	: >"$TMP/received"
	injectors_set ignore-gfp-wait Y && over_ferry 1 send_under_failures && some_failed &&
		await cmp "$TMP/file" "$TMP/received"
}

survives_any_failures() {
	defer injectors_set probability 0
	fail_allocations 4 && python3 -B "$SELFTESTS/sockets/memory.py" $rounds && some_failed
}

with_server() { serve && "$@"; }

must sockets_up
must injectors_aim rdma_ferry_sock
head -c $((6 * 16384 + 100)) /dev/urandom >"$TMP/file"
check "a stream arrives whole while every atomic allocation fails" \
	scoped with_server survives_atomic_failures
check "a stream arrives whole, whichever allocations fail" scoped survives_any_failures
check "no connection is left to hold the module" await rmmod rdma_ferry_sock
