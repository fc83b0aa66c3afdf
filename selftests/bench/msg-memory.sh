#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the kernel memory of one end of a channel, and of one end of a session with its lane, by
# tracing allocations.
# Set-up: nodes on softib.
#
# kernels: stock
# figures: msg_kib_per_idle_peer msg_kib_per_peer_with_channel msg_kib_per_elastic_channel
# figures: msg.memory
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"
. "$SELFTESTS/lib/bench.sh"

count=25
all_events=(kmem:{kmalloc,kfree,kmem_cache_{alloc,free},mm_page_{alloc,free}})

# traced EVENTS COMMAND...: runs the command while those events are added to the trace.
traced() {
	echo "$1" >"$tracing/set_event"
	must "${@:2}"
	: >"$tracing/set_event"
	must not grep '^overrun: [1-9]' "$tracing"/per_cpu/*/stats
}

# held [REGEX]: prints the bytes that were allocated and not freed since the trace began, leaving
# out the allocations whose lines match. Compound pages are slabs, whose objects are counted
# instead.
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

# measure KEY FUNCTION: calls the function `count` times, and reports the memory for each end. Each
# call has to create two ends.
measure() {
	: >"$tracing/trace"
	traced 'kmem:kmalloc kmem:kfree' repeat "$2"
	figure "msg.memory.$1_kib" $(($(held '[[](softib|ferry_check)[]]') / (2 * count * 1024)))
}

connect() { ulp connect "$1" service=s "client=$a" "to=${address[$b]}" "${@:2}" && ulp_wait "$1" connected=1; }
plain() { connect "plain$1"; }
reserved() { connect "reserved$1" reserve=1 traffic_class=1; }
in_own_session() { connect "alone$1" "traffic_class=$(($1 + 1))"; }

# Measures Ferry's own allocations for each kind of object.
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

# idle_peers channels|watches KEY: measures all that the kernel allocates for a peer, including the
# device's queues.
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

# Each channel is the first of its session, so the figure includes what a session allocates for its
# first channel.
elastic_channels() {
	must load_peers 100
	must set_peers watches 100
	: >"$tracing/trace"
	traced "${all_events[*]}" set_peers elastic 100
	figure msg_kib_per_elastic_channel "$(ratio "$(held)" $((2 * 100 * 1024)))"
}

must transport_up softib
from=${address[$a]} to=${address[$b]}
must mount_tracefs
defer eval "echo $(awk '{ print $1 }' "$tracing/buffer_size_kb") >$tracing/buffer_size_kb"
echo 32768 >"$tracing/buffer_size_kb"
! selected msg_kib_per_idle_peer || scoped idle_peers watches msg_kib_per_idle_peer
! selected msg_kib_per_peer_with_channel || scoped idle_peers channels msg_kib_per_peer_with_channel
! selected msg_kib_per_elastic_channel || scoped elastic_channels
! selected msg.memory || scoped parts
