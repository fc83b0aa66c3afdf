#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves what a channel can do as it opens and ends: data with a connect, a refusal's reason, a
# half-close, a graceful close and an abort, each in any state. Also proves copied replies, the
# choice of a channel's cgroup, and that a service watch misses no restart.
# Set-up: two nodes on softib.
#
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

cgroups=$TMP/cgroups
# The flags that the sockets use.
socket_flags=(atomic=1 elastic=1 pipeline=1)

connects_with_data() {
	local len

	for len in 0 1 128; do
		ulp "listen c$len client=$b; connect c$len client=$a to=${address[$b]} data=$len"
		channel_wait "c$len"
		end_is "c$len.0" "data_len=$len"
	done
	ulp "listen picky client=$b refuse=1 reason=4000000000; listen mute client=$b refuse=1"
	connect_fails EACCES picky data=8
	end_is picky reason=4000000000
	connect_fails EACCES mute
	end_is mute reason=0
}

# The window is full when the client shuts down.
half_closes() {
	channel c window=8192
	ulp "set c.0 on=recv do=stall; start c len=1000 count=100"
	ulp_wait c full=1
	ulp "stop c; shutdown c; shutdown c"
	ulp_wait c.0 actions=1
	end_is c.0 eof=0
	ulp set c.0 on=nothing
	ulp_wait c.0 eof=1
	end_is c.0 received=8
	# The end that has shut down still receives and replies.
	end_run c.0 kind=request len=8 bulk=20000 reply_room=20000 count=3
	audit_whole c
	end_run c len=8
	end_is c refusal=EPIPE eof=0 accepted=8
	ulp shutdown c.0
	ulp_wait c eof=1
}

# Replies wait for room in the window, and some requesters lend a key that the reply does not use.
copies_replies() {
	channel c window=8192 reply=copy reply_len=4096 "${socket_flags[@]}"
	end_run c kind=request len=8 reply_room=0,20000 count=12 parallel=12
	audit_whole c
	end_is c answer_bytes=$((12 * 4096))
	end_is c.0 started=0 delivered=0
	holds "${end[full]} > 0"
}

# close_delivers NAME [CHANNEL-ARGUMENT...]: the close waits for a stalled peer, discards what that
# peer sends meanwhile, and still gets its replies.
close_delivers() {
	channel "$@"
	ulp "set $1.0 on=recv do=stall"
	ulp "start $1 kind=mixed len=8-19 bulk=100,70000 reply_room=0,20000 parallel=12"
	ulp_wait "$1" accepted=12
	ulp "linger $1; start $1.0 kind=mixed len=4000 bulk=20000 count=40"
	# That is more than a window, so the close has to go on acknowledging.
	ulp_wait "$1.0" not_delivered=40
	end_is "$1" closed=0 received=0
	ulp set "$1.0" on=nothing
	ulp_wait "$1" closed=1
	end_fails "$1.0" ESHUTDOWN
	end_is "$1.0" eof=1 received=12 delivered=0
	end_is "$1" delivered=12 failed=0 disconnected=0
	audit "$1"
}

closes_gracefully() {
	close_delivers plain
	close_delivers socket "${socket_flags[@]}"
}

both_ends_close() {
	local name

	channel c window=8192 on=recv do=stall
	for name in c c.0; do ulp start "$name" kind=mixed len=1000 bulk=20000 count=100; done
	for name in c c.0; do ulp_wait "$name" accepted=4 actions=1; done
	ulp "linger c timeout_ms=3600000; linger c.0 timeout_ms=3600000"
	for name in c c.0; do
		ulp_wait "$name" closed=1
		end_is "$name" delivered=0 unknown=0
	done
}

# A graceful close that a stalled peer holds up ends at its timeout, or with an abort.
close_gives_up() {
	local name began

	for name in c d; do
		channel "$name" on=recv do=stall
		ulp start "$name" len=8 count=3
		ulp_wait "$name" accepted=3
	done
	began=${EPOCHREALTIME/./}
	ulp "linger d; linger c timeout_ms=300"
	ulp_wait c closed=1
	holds "${EPOCHREALTIME/./} - $began >= 290000"
	end_is c not_delivered=3
	end_fails c.0 ESHUTDOWN
	end_is c.0 eof=0
	ulp abort d
	ulp_wait d closed=1
	end_is d unknown=3
	end_fails d.0 ECONNRESET
}

ends_from_atomic_callbacks() {
	ulp "listen c client=$b on=eof do=linger ${socket_flags[*]}"
	ulp "connect c client=$a to=${address[$b]} on=sent do=shutdown ${socket_flags[*]}"
	channel_wait c
	ulp start c len=8
	end_fails c ESHUTDOWN
	end_is c eof=1 delivered=1
	# The message that is being taken counts as delivered, and those behind it do not.
	channel d "${socket_flags[@]}"
	ulp "set d.0 on=recv do=linger; start d len=8 count=5"
	end_fails d ESHUTDOWN
	end_is d eof=1 delivered=1 unknown=0
	channel e "${socket_flags[@]}"
	ulp "set e.0 on=recv do=abort; start e len=8"
	end_fails e ECONNRESET
	ulp_wait e.0 closed=1
}

# ends_at_any_time linger|abort ERRNO: the opener gets that errno if the service closes during its
# accept callback.
ends_at_any_time() {
	ulp "listen $1 client=$b on=accept do=$1; connect $1 client=$a to=${address[$b]}"
	end_fails "$1" "$2"
	ulp_wait "$1.0" closed=1
	ulp "$1 $1"
	ulp_wait "$1" closed=1
	ulp "connect early-$1 client=$a to=$(softib_gid 0) port=1234; $1 early-$1"
	ulp_wait "early-$1" closed=1
}

ends_early_and_late() {
	ends_at_any_time linger ESHUTDOWN
	end_is linger eof=1
	ends_at_any_time abort ECONNRESET
}

# Starts requests that keep memory lent: the peer has a key for each buffer, and a loan of a region.
lend_memory() {
	channel c reply=hold
	channel other
	export_region c size=9000
	end_run c.0 kind=write "key=$key" bulk=9000
	ulp start c kind=request len=8 reply_room=70000 count=2
	ulp_wait c.0 requests=2
}

# An ordinary close would wait five seconds for the memory, and nothing else ends the lane.
aborts_a_silent_peer() {
	local began

	lend_memory
	transport_cut
	ulp start c from=irqs_off kind=sg len=8 bulk=70000
	ulp_wait c accepted=3
	began=${EPOCHREALTIME/./}
	ulp abort c
	ulp_wait c closed=1
	holds "${EPOCHREALTIME/./} - $began < 4000000"
	end_is c failed=3 status=EPIPE disconnected=0
	holds "${end[unknown]} >= 1"
	transport_heal
	end_fails c.0 ECONNRESET
	exchange_messages other
}

cgroups_up() {
	mkdir "$cgroups" && mount -t cgroup2 none "$cgroups" && defer umount "$cgroups" &&
		echo +memory >"$cgroups/cgroup.subtree_control" &&
		mkdir "$cgroups"/{first,second} && defer rmdir "$cgroups"/{first,second}
}

kernel_memory() { awk '$1 == "kernel" { print $2 }' "$cgroups/$1/memory.stat"; }

pays_for_a_window() { holds "$(kernel_memory "$1") >= 1048576"; }

charges_its_cgroup() {
	local name

	channel c elastic=1 window=1048576
	for name in first second; do
		(echo $BASHPID >"$cgroups/$name/cgroup.procs" && ulp charge c)
	done
	not pays_for_a_window first
	ulp "set c.0 on=recv do=stall; start c len=4096 count=200"
	ulp_wait c accepted=200
	await pays_for_a_window first
	not pays_for_a_window second
}

watches_a_service() {
	local incarnation

	ulp watch w "client=$a" "to=${address[$b]}" service=s
	ulp_wait w events=1
	end_is w error=ECONNREFUSED
	ulp "listen other client=$b"
	await end_is w error=ENOENT
	ulp "listen s client=$b"
	ulp_wait w appeared=1
	end_is w "peer=${address[$b]}"
	incarnation=${end[peer_incarnation]}
	ulp_fails ETIME wait s.0 seconds=0

	ulp "unlisten other; watch once client=$a to=${address[$b]} service=s once=1"
	ulp_wait once closed=1
	end_is w appeared=1 error=0
	ulp "unlisten s; listen s client=$b"
	ulp_wait w appeared=2
	ulp destroy "$b"
	node_up "$b"
	ulp "listen s client=$b"
	ulp_wait w appeared=3
	not end_is w "peer_incarnation=$incarnation"
	ulp "unlisten s"
	await end_is w error=ENOENT
	ulp "listen s client=$b"
	ulp_wait w appeared=4
	ulp unwatch w
	await prints 0 counter channels
}

must transport_up softib
must load_module ferry_check

between_nodes "a connect carries data, and a refusal its reason" connects_with_data
between_nodes "a half-close follows the last message, and leaves the other way open" half_closes
between_nodes "a copied reply stalls its request while the window is full" copies_replies
between_nodes "a graceful close delivers everything, and then eof" closes_gracefully
between_nodes "two ends that close gracefully do not wait for each other" both_ends_close
between_nodes "a graceful close ends at its timeout, or with an abort" close_gives_up
between_nodes "atomic callbacks shut down, close gracefully and abort" ends_from_atomic_callbacks
between_nodes "a channel is closed while it opens, and once it has ended" ends_early_and_late
with_setting peer_silence_ms 600000 between_nodes "an abort takes its memory from a silent peer" \
	aborts_a_silent_peer
between_nodes "a service watch reports each start and end of its service" watches_a_service

# The debug kernel has no cgroups.
[ "${FERRY_KERNEL:-}" != debug ] || exit 0
must cgroups_up
between_nodes "a channel's buffers are charged to the first cgroup that it is given" \
	charges_its_cgroup
