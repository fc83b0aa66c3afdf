#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the counters, the tracepoints, `ferry peer list` and `ferry channel list` report what
# the message service has done, and that another namespace sees none of the lists.
# Set-up: two nodes on softib.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

declare -A before=() now=()

# stats_read ARRAY
stats_read() {
	local -n values=$1
	local name value

	# shellcheck disable=SC2004,SC2034 # It refers to the caller's array.
	while read -r name value; do values[$name]=$value; done < <(ferry stats)
}

# grew COUNTER=AMOUNT...: each counter has grown by that amount since `before` was read. The amount
# + means any growth.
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
	# This bulk data is too large to be copied through frames.
	end_run c kind=request len=8 bulk=20000 reply_room=28000 count=3
	audit_whole c
	grew messages_sent=16 messages_received=13 bulk_bytes=144000 sends_blocked=0 frames_sent=+ \
		frames_received=+ outcomes_unknown=0 outcomes_not_delivered=0 lanes_lost=0 \
		protocol_errors=0 bytes_replayed=0
	ulp reset
	await grew sessions=0 channels=0
}

# The counters show a full window, a replay, undelivered messages and a failed connection.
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

# softib completes a send within the call that posts it, so its queue is busy only if it is held.
packs_small_messages() {
	channel c
	stats_read before
	softib_set 1 rc/hold 1
	ulp start c len=64 count=200
	ulp_wait c accepted=200
	softib_set 1 rc/hold 0
	audit_whole c
	stats_read now
	holds "${now[frames_sent]} - ${before[frames_sent]} < 200 / 4"
}

# traced COUNT REGEX: exactly COUNT lines of the trace match.
traced() { equal "$(grep -cE "$2" "$TMP/trace")" "$1"; }

# The tracepoints record each step in the life of a channel.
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

# listed peer|channel|lane REGEX: exactly one row of that list matches. BASH_REMATCH has its groups.
listed() {
	local lines

	lines=$(rows ferry "$1" list | grep -E "^$2\$") && [[ $lines != *$'\n'* && $lines =~ ^$2$ ]] ||
		! { echo "not listed once: $2" && ferry "$1" list; } >&2
}

count_listed() { ferry -H "$1" list | wc -l; }

lists_peers() {
	local id

	prints "" ferry peer list
	channel c
	channel d
	end_read c
	printf -v id %016x "${end[peer_id]}"
	local usual="session [0-9]+ state connected presence alive node $a host $HOSTNAME id $id"

	usual+=" address ${address[$b]} dialled ${address[$b]} port-number 7470 dev ${device[$a]}/1"
	await listed peer "$usual version 2 channels 2 lanes-up 1 lanes-peak 1 lanes-started 1"
	listed peer ".* connected .* node $b .* address ${address[$a]} dev ${device[$b]}/1 .*"
	matches "$(ferry --json peer list)" "\"incarnation\": *\"$(printf %016x "${end[peer_incarnation]}")\""
	prints 2 count_listed peer

	ulp "close d; reconnect c"
	await listed peer "$usual version 2 channels 1 lanes-up 1 lanes-peak 1 lanes-started 2"
	ulp "connect e service=c client=$a to=${address[$b]} pkey=0xffff traffic_class=32"
	ulp_wait e connected=1
	await listed peer "$usual pkey 0xffff tclass 32 version 2 channels 1 lanes-up 1 lanes-peak 1 lanes-started 1"

	transport_cut
	ulp "connect f service=c client=$a to=${address[$b]} traffic_class=64"
	listed peer ".* connecting presence (unknown|dead) node $a dialled ${address[$b]} .*tclass 64 channels 1 lanes-up 0 .*"
	listed channel ".* opening node $a client $a end uses service c .*"
	transport_heal
	ulp reset
	await prints "" ferry peer list
}

lists_channels() {
	local session lane

	prints "" ferry channel list
	channel c window=16384
	listed lane "id ([0-9]+) state up node $a session ([0-9]+) .* pkey 0xffff mtu 2048 .*"
	lane=${BASH_REMATCH[1]} session=${BASH_REMATCH[2]}
	local mine="node $a client $a end uses service c session $session peer $HOSTNAME lane $lane"
	local theirs="node $b client $b end serves service c session [0-9]+ .* window 16384"

	mine+=" dev ${device[$a]}/1 window 16384"
	end_run c len=8 count=5
	ulp "export c.0; export c.0; set c.0 on=recv do=stall; start c kind=sg len=1000 count=3"
	# A message takes a header of 8 bytes.
	await listed channel "id [0-9]+ state stalled $theirs unacknowledged 0 waiting 3024 operations 0 regions 2 sent 0 received 5"
	listed channel "id [0-9]+ state open $mine unacknowledged 3024 waiting 0 operations 3 regions 0 sent 8 received 0"
	ulp set c.0 on=nothing
	audit_whole c
	listed channel "id [0-9]+ state open $theirs unacknowledged 0 waiting 0 operations 0 regions 2 sent 0 received 8"

	ulp close c
	end_fails c.0 ESHUTDOWN
	listed channel "id [0-9]+ state gone node $b .* service c .* regions 0 .*"
	prints 1 count_listed channel
}

# The list needs more than one netlink message, and the channels of its two clients alternate.
lists_many() {
	local i

	ulp listen s "client=$b" window=8192 depth=1
	for i in {1..120}; do ulp connect "c$i" service=s "client=$a" "to=${address[$b]}" window=8192 depth=1; done
	ulp_wait c120 connected=1
	ferry -H channel list | cut -d' ' -f1 >"$TMP/ids"
	sort -cnu "$TMP/ids"
	equal "$(wc -l <"$TMP/ids")" 240
	prints "" unshare --net ferry channel list
	prints "" unshare --net ferry peer list
}

must transport_up softib
must load_module ferry_check
must mount_tracefs

scenario "the counters count traffic, sessions and channels" counts_traffic
between_nodes "and full windows, replays, lost messages and failed lanes" counts_trouble
between_nodes "small messages share frames while the lane is busy" packs_small_messages
between_nodes "the tracepoints follow a channel's life" traces
between_nodes "ferry peer list shows each session, its class and its lanes" lists_peers
between_nodes "ferry channel list shows each end, and what it holds" lists_channels
between_nodes "a long list is whole, and no other namespace sees it" lists_many
