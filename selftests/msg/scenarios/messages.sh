# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Messages of every size and layout arrive whole and in order, from any context. A full window gives
# EAGAIN and then `writable`, and a stalled client holds up no other client.

# Sizes around 0, the devices' limits for inline data, an MTU and a frame.
edges=0-96,448-520,976-1032,4024-4096

every_copied_size() {
	full_or_brief 0-4096 "$edges"
	channel c
	ulp "start c len=$REPLY; start c.0 len=$edges"
	audit_whole c
}

# A message that travels alone is not packed with others, so its size decides the frame's size.
lone_messages() {
	full_or_brief "$edges" 0-9,511-513,4088-4096
	channel c
	ulp start c "len=$REPLY" burst=1
	audit_whole c
}

# bulk_sizes SENDER-LAYOUT RECEIVER-LAYOUT: the sizes cross the limits of an MR, which holds 256
# pages or one ragged entry, and whose key repeats after 256 uses.
bulk_sizes() {
	full_or_brief 65535-65537,1048575-1048577 1048577
	[[ $* != *ragged* ]] || full_or_brief 65535-65537,1048577 65537
	channel c "layout=$2"
	ulp start c kind=sg "layout=$1" len=0,3,4,4095,4096 "bulk=0,1,7-9,4095-4097,$REPLY" parallel=2
	audit_whole c
}

largest_message() {
	full_or_brief 16777215-16777216 16777216
	channel c layout=large
	ulp start c kind=sg layout=large len=4096 "bulk=$REPLY" parallel=1
	audit_whole c
	end_read c.0
	holds "${end[received_bytes]} >= 16777216 + 4096"
}

kinds_keep_order() {
	full_or_brief 600 100
	channel c
	ulp "start c kind=mixed len=0-300 bulk=0,0,1,9000,0 reply_room=0,5000,0 count=$REPLY parallel=16"
	ulp "start c.0 kind=mixed len=2000-2100 bulk=0,70000,0,0,0,0,0 count=$((REPLY / 4))"
	audit_whole c
}

# A task, code with interrupts off, a softirq and a hard interrupt send on one channel at once.
all_contexts() {
	local from

	full_or_brief 400 50
	channel c window=8192
	for from in task irqs_off softirq hardirq; do
		ulp start c "from=$from" kind=mixed len=4-200 bulk=0,0,0,600 "count=$REPLY"
	done
	audit_whole c
	end_is c.0 "received=$((4 * REPLY))"
}

# window_fills SERVICE-WINDOW CLIENT-WINDOW: the smaller window counts. A message of 1000 bytes
# takes 1000 to 1024 bytes of it, so 16 messages fill it.
window_fills() {
	ulp "listen c client=$b window=$1 on=recv do=stall"
	ulp "connect c client=$a to=${address[$b]} window=$2"
	channel_wait c
	ulp start c len=1000 count=100
	ulp_wait c full=1
	ulp_wait c.0 actions=1
	end_is c accepted=16 completed=0
	ulp set c.0 on=nothing
	audit_whole c
	end_is c.0 received=100
}

depth_fills() {
	channel c depth=5 reply=hold
	ulp start c kind=request len=8 count=20 parallel=20
	ulp_wait c full=1
	ulp_wait c.0 requests=5
	end_is c accepted=5 completed=0
	ulp set c.0 reply=now
	audit_whole c
	end_is c succeeded=20
}

# The replier's depth is 1, so most of its replies have to wait.
replies_exceed_depth() {
	ulp "listen c client=$b depth=1 reply=hold; connect c client=$a to=${address[$b]} depth=1024"
	channel_wait c
	full_or_brief 1024 64
	ulp start c kind=request len=8 "count=$REPLY" "parallel=$REPLY"
	ulp_wait c.0 "requests=$REPLY"
	ulp set c.0 reply=now
	audit_whole c
	ulp_wait c.0 full=1
}

# Both ends flood a channel that has the smallest window, and neither deadlocks.
smallest_window() {
	full_or_brief 600 80
	channel c window=8192 depth=2
	ulp "start c len=4096,0,4095,1,2000 count=$REPLY; start c.0 len=4096 count=$REPLY"
	audit_whole c
	ulp "start c kind=mixed len=4096,8 bulk=0,0,100 count=$((REPLY / 2))"
	ulp "start c.0 kind=mixed len=4096,16,4000 reply_room=0,100 count=$((REPLY / 2))"
	audit_whole c
	ulp_wait c full=1
	ulp_wait c.0 full=1
}

# Each burst starts only when the previous one has completed, and so meets the receiver at some
# point on its way to sleep.
bursts_and_silence() {
	local burst

	full_or_brief 100 12
	channel c
	for burst in 1 3 70; do
		ulp start c len=8-200 "burst=$burst" gap_us=3000 "count=$((burst * REPLY))"
		audit_whole c
	done
	ulp start c.0 kind=request len=8 bulk=0,100 burst=1 gap_us=3000 "count=$REPLY"
	audit_whole c
}

# stall_resumes recv|get_buffer
stall_resumes() {
	channel c "on=$1" do=stall
	ulp start c kind=sg len=16 bulk=5000 count=8
	ulp_wait c.0 actions=1
	# Completions and signals go on meanwhile.
	ulp "set c on=nothing; start c.0 len=16 count=10; start c from=softirq kind=signal"
	ulp_wait c.0 delivered=10 signals=1
	end_is c.0 received=0
	ulp set c.0 do=bounce every=2
	audit_whole c
	end_is c.0 received=8 buffers_given=8 buffers_put=0
}

# eight_clients stall|sleep: the first client stops taking messages, and the second floods the lane.
eight_clients() {
	local i count

	full_or_brief 150 20
	count=$REPLY
	for i in {1..8}; do
		ulp "client a$i node=$a; client b$i node=$b; listen c$i client=b$i"
		ulp connect "c$i" "client=a$i" "to=${address[$b]}"
	done
	for i in {1..8}; do channel_wait "c$i"; done
	ulp "set c1.0 on=recv do=$1; start c1 len=512 count=400; start c2 len=1000 count=0"
	ulp_wait c1 full=1
	end_advances c2.0
	for i in {3..8}; do
		ulp start "c$i" kind=mixed len=8-64 bulk=0,0,0,3000 "count=$count"
		ulp start "c$i.0" len=8-64 "count=$count"
	done
	for i in {3..8}; do audit_whole "c$i"; done
	end_advances c2.0
	end_is c1.0 received=0
	ulp "stop c2; set c1.0 on=nothing"
	audit_whole c1
	audit_whole c2
	await has_one_lane
}

between_nodes "copied messages of every size arrive whole" every_copied_size
between_nodes "so do messages that travel alone" lone_messages
between_nodes "bulk data of every size, from and to whole pages" bulk_sizes pages pages
between_nodes "bulk data from ragged entries to shifted ones" bulk_sizes ragged shifted
between_nodes "bulk data from large entries to ragged ones" bulk_sizes large ragged
between_nodes "a message of 16 MiB" largest_message
between_nodes "copied, bulk and request messages keep their order" kinds_keep_order
between_nodes "a task, a softirq, an interrupt and IRQs-off code send at once" all_contexts
between_nodes "the service's window gives EAGAIN, then writable" window_fills 16384 65536
between_nodes "and so does the client's" window_fills 1048576 16384
between_nodes "and so does the depth" depth_fills
between_nodes "replies wait for the depth of their own end" replies_exceed_depth
between_nodes "both ends flood through the smallest window" smallest_window
between_nodes "a burst and then silence loses no wake-up" bursts_and_silence
between_nodes "a channel that stalls in recv resumes" stall_resumes recv
between_nodes "a channel that stalls in get_buffer resumes" stall_resumes get_buffer
between_nodes "eight clients share a lane while one stalls and one floods" eight_clients stall
between_nodes "and while one sleeps in its callback" eight_clients sleep
