#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Counters, tracepoints and lists tell the admin what the message service did.

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

tracing=/sys/kernel/tracing
declare -A before=() now=()

# stats_read ARRAY
stats_read() {
	local -n values=$1
	local name value

	# shellcheck disable=SC2034 # It refers to the caller's array.
	while read -r name value; do values[$name]=$value; done < <(ferry stats)
}

# grew COUNTER=AMOUNT...: since `before` was read. An amount of + is any.
grew() {
	local pair name

	stats_read now
	for pair; do
		name=${pair%=*}
		case ${pair#*=} in
		+) holds "${now[$name]} > ${before[$name]}" ;;
		*) equal "$name=$((now[$name] - before[$name]))" "$pair" ;;
		esac || return
	done
}

counts_traffic() {
	stats_read before
	nodes_up
	channel c window=8192
	grew sessions=2 channels=2 lanes_started=2 messages_sent=0
	end_run c len=100 count=10 burst=1
	end_run c kind=request len=8 bulk=5000 reply_room=7000 count=3
	audit_whole c
	grew messages_sent=16 messages_received=16 bulk_bytes=36000 sends_blocked=0 frames_sent=+ \
		frames_received=+ outcomes_unknown=0 outcomes_not_delivered=0 lanes_lost=0 \
		protocol_errors=0 bytes_replayed=0
	ulp reset
	await grew sessions=0 channels=0
}

counts_trouble() {
	channel c window=8192 on=recv do=stall
	stats_read before
	ulp start c len=1000 count=20
	ulp_wait c full=1
	ulp_wait c.0 actions=1
	ulp reconnect c
	await grew lanes_started=2 bytes_replayed=+ sends_blocked=+
	ulp close c
	end_read c
	grew "outcomes_not_delivered=${end[accepted]}"
	connect_fails ECONNREFUSED d port=1234
	grew lanes_not_connected=+
}

packs_small_messages() {
	channel c
	stats_read before
	end_run c len=64 count=5000
	stats_read now
	holds "${now[frames_sent]} - ${before[frames_sent]} < 5000 / 4"
}

# traced COUNT EXTENDED-REGEX
traced() { equal "$(grep -cE "$2" "$TMP/trace")" "$1"; }

traces() {
	: >"$tracing/trace"
	echo 1 >"$tracing/events/ferry/enable"
	channel c
	end_run c kind=sg len=33 bulk=4444
	end_run c kind=read key=0 bulk=1
	ulp close c
	end_fails c.0 ESHUTDOWN
	echo 0 >"$tracing/events/ferry/enable"
	cat "$tracing/trace" >"$TMP/trace"

	traced 1 "ferry_lane: session=[0-9]+ peer=$(printf %016x "${end[peer_id]}") up error=0"
	traced 2 'ferry_channel: channel=[0-9]+ connected error=0'
	traced 1 'ferry_channel: channel=[0-9]+ disconnected error=-108'
	traced 1 'ferry_channel: channel=[0-9]+ closed'
	traced 1 'ferry_message: channel=[0-9]+ sent len=33 bulk=4444'
	traced 1 'ferry_message: channel=[0-9]+ received len=33 bulk=4444'
	traced 1 'ferry_op_done: channel=[0-9]+ status=0 outcome=delivered'
	traced 1 'ferry_op_done: channel=[0-9]+ status=-126 outcome=not.delivered'
	not traced 0 'ferry_frame: session=[0-9]+ sent len=[1-9]'
	not traced 0 'ferry_frame: session=[0-9]+ received len=[1-9]'
}

must wire_up softib
must load_module ferry_check
[ -d "$tracing/events" ] || must mount -t tracefs tracefs "$tracing"

scenario "the counters count traffic, sessions and channels" counts_traffic
between_nodes "and full windows, replays, lost messages and failed lanes" counts_trouble
between_nodes "small messages share frames while the lane is busy" packs_small_messages
between_nodes "the tracepoints follow a channel's life" traces
