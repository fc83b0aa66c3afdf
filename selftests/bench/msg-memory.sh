#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The kernel memory that one end of a channel, and of a session with its lane, takes.
# kernels: stock
# figures: msg_kib_per_idle_peer msg_kib_per_peer_with_channel msg_kib_per_elastic_channel
# figures: msg.memory
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"
# shellcheck source=selftests/bench/lib.sh
. "$SELFTESTS/bench/lib.sh"

count=25
tracing=/sys/kernel/tracing
all_events=(kmem:{kmalloc,kfree,kmem_cache_{alloc,free},mm_page_{alloc,free}})

# traced EVENTS COMMAND...: adds to the trace.
traced() {
	echo "$1" >"$tracing/set_event"
	must "${@:2}"
	: >"$tracing/set_event"
	must not grep '^overrun: [1-9]' "$tracing"/per_cpu/*/stats
}

# held [REGEX]: prints the bytes allocated and not freed since the trace began, but
# for lines that match. Compound pages are slabs, whose objects count instead.
held() {
	awk -v except="${1:-^$}" '
		function field(name) {
			match($0, " " name "=[^ ]+")
			return substr($0, RSTART + length(name) + 2, RLENGTH - length(name) - 2)
		}
		/ (kfree|kmem_cache_free): / { delete size[field("ptr")]; next }
		/ mm_page_free: / { delete size[field("pfn")]; next }
		$0 ~ except { next }
		/ (kmalloc|kmem_cache_alloc): / { size[field("ptr")] = field("bytes_alloc") }
		/ mm_page_alloc: .* migratetype=0 / && !/__GFP_COMP/ {
			size[field("pfn")] = 4096 * 2 ^ field("order")
		}
		END { for (at in size) sum += size[at]; printf "%d\n", sum }' "$tracing/trace"
}

repeat() {
	local i

	for ((i = 1; i <= count; i++)); do "$1" "$i" || return; done
}

# measure KEY FUNCTION: which is called `count` times, and makes two ends each time.
measure() {
	: >"$tracing/trace"
	traced 'kmem:kmalloc kmem:kfree' repeat "$2"
	figure "msg.memory.$1_kib" $(($(held '[[](softib|ferry_check)[]]') / (2 * count * 1024)))
}

connect() { ulp connect "$1" service=s "client=$a" "to=${address[$b]}" "${@:2}" && ulp_wait "$1" connected=1; }
plain() { connect "plain$1"; }
reserved() { connect "reserved$1" reserve=1 traffic_class=1; }
in_own_session() { connect "alone$1" "traffic_class=$(($1 + 1))"; }

# Ferry's own allocations, part by part.
parts() {
	must load_module ferry_check
	must nodes_up
	must channel s
	must connect first traffic_class=1

	measure channel plain
	measure channel_with_windows reserved
	measure channel_session_and_lane in_own_session
	must ulp reset
}

# idle_peers channels|watches KEY: all that the kernel takes, the device's queues included.
idle_peers() {
	local peers suffix=([10]=_at_10 [100]='')

	must load_peers 100
	: >"$tracing/trace"
	for peers in 10 100; do
		traced "${all_events[*]}" set_peers "$1" $peers
		must prints $((2 * peers)) queue_pairs
		figure "$2${suffix[peers]}" $(($(held) / (2 * peers * 1024)))
	done
}

# Each is the first channel of its session, so it also pays for what a session adds for that.
elastic_channels() {
	must load_peers 100
	must set_peers watches 100
	: >"$tracing/trace"
	traced "${all_events[*]}" set_peers elastic 100
	figure msg_kib_per_elastic_channel "$(ratio "$(held)" $((2 * 100 * 1024)))"
}

must wire_up softib
from=${address[$a]} to=${address[$b]}
[ -d "$tracing/events" ] || must mount -t tracefs tracefs "$tracing"
defer eval "echo $(awk '{ print $1 }' "$tracing/buffer_size_kb") >$tracing/buffer_size_kb"
echo 32768 >"$tracing/buffer_size_kb"
! selected msg_kib_per_idle_peer || scoped idle_peers watches msg_kib_per_idle_peer
! selected msg_kib_per_peer_with_channel || scoped idle_peers channels msg_kib_per_peer_with_channel
! selected msg_kib_per_elastic_channel || scoped elastic_channels
! selected msg.memory || scoped parts
