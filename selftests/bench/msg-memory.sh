#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The kernel memory that one end of a channel, and of a session with its lane, takes.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

count=100
tracing=/sys/kernel/tracing

# Prints the bytes allocated and not freed since the trace began, but for the device's and the ULP's.
held() {
	awk '/ kmalloc: / && !/\[(softib|ferry_check)\]/ {
			match($0, /ptr=[^ ]+/); ptr = substr($0, RSTART, RLENGTH)
			match($0, /bytes_alloc=[0-9]+/); size[ptr] = substr($0, RSTART + 12, RLENGTH - 12)
		}
		/ kfree: / { match($0, /ptr=[^ ]+/); delete size[substr($0, RSTART, RLENGTH)] }
		END { for (ptr in size) sum += size[ptr]; print sum }' "$tracing/trace"
}

# measure KEY FUNCTION: which is called `count` times, and makes two ends each time.
measure() {
	local i

	: >"$tracing/trace"
	echo 'kmem:kmalloc kmem:kfree' >"$tracing/set_event"
	for ((i = 1; i <= count; i++)); do must "$2" "$i"; done
	: >"$tracing/set_event"
	must not grep '^overrun: [1-9]' "$tracing"/per_cpu/*/stats
	figure "msg.memory.$1_kib" $(($(held) / (2 * count * 1024)))
}

connect() { ulp connect "$1" service=s "client=$a" "to=${address[$b]}" "${@:2}" && ulp_wait "$1" connected=1; }
plain() { connect "plain$1"; }
reserved() { connect "reserved$1" reserve=1 traffic_class=1; }
in_own_session() { connect "alone$1" "traffic_class=$(($1 + 1))"; }

must wire_up softib
must load_module ferry_check
[ -d "$tracing/events" ] || must mount -t tracefs tracefs "$tracing"
defer eval "echo $(awk '{ print $1 }' "$tracing/buffer_size_kb") >$tracing/buffer_size_kb"
echo 32768 >"$tracing/buffer_size_kb"
must nodes_up
must channel s
must connect first traffic_class=1

measure channel plain
measure channel_with_windows reserved
measure channel_session_and_lane in_own_session
must ulp reset
