# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Requests and replies carry bulk data, replies that do not fit are reported, and a request that
# times out or is cancelled completes exactly once and leaves the channel usable.

# request_bulk BULK REPLY-ROOM
request_bulk() {
	channel c layout=shifted
	ulp "start c kind=request len=0,1,64,4096 bulk=$1 reply_room=$2 count=8 layout=ragged"
	ulp "start c.0 kind=request len=8 bulk=$1 reply_room=$2"
	audit_whole c
	end_is c succeeded=$((8 + 3))
}

short_reply() {
	channel c reply_len=10 reply_bulk=100
	end_run c kind=request len=64 reply_room=50000
	audit_whole c
	end_is c answer_bytes=110
}

# A reply that is longer than its buffer is truncated, and the request ends with EOVERFLOW.
long_reply() {
	channel c reply_len=101
	end_run c kind=request len=8 reply_size=100
	end_is c status=EOVERFLOW outcome=DELIVERED answer_bytes=100
	end_run c kind=request len=8 reply_size=101
	end_is c status=0 answer_bytes=201
	audit c
}

reply_exceeds_room() {
	channel c reply_bulk=5001
	ulp start c kind=request len=8 reply_room=5000
	ulp_wait c.0 requests=1
	end_is c.0 refusal=EMSGSIZE
	end_run c.0 kind=request len=8 reply_room=5001
	end_is c.0 status=0 answer_bytes=5009
}

request_times_out() {
	local began

	channel c reply=hold
	began=${EPOCHREALTIME/./}
	end_run c kind=request len=8 reply_room=5000 timeout_ms=500
	holds "${EPOCHREALTIME/./} - $began >= 490000"
	end_is c status=ETIMEDOUT answer_bytes=0
	ulp_wait c.0 requests=1
	# The late reply must touch no memory, and answer no other request.
	ulp start c from=softirq kind=request len=16 reply_room=100
	ulp_wait c.0 requests=2
	ulp set c.0 reply=now
	audit c
	end_is c timed_out=1 succeeded=1 answer_bytes=116
}

# Requests that time out unanswered do not use up the channel's depth.
never_answered() {
	channel c reply=never depth=4
	end_run c kind=request len=8 count=12 timeout_ms=100
	end_is c timed_out=12
	ulp set c.0 reply=now
	end_run c kind=request len=8 count=4
	end_is c succeeded=4
	audit c
}

cancel_request() {
	channel c reply=hold
	ulp start c kind=request len=8 bulk=9000 reply_room=9000 count=3
	ulp_wait c.0 requests=3
	ulp cancel c
	ulp_wait c idle=1
	ulp "cancel c; set c.0 reply=now"
	audit c
	end_is c cancels=3 cancelled=3 not_delivered=0 answer_bytes=0
}

# give_up_stalled recv|get_buffer cancel|timeout: messages are given up while the receiver stalls in
# that callback, and later messages still arrive.
give_up_stalled() {
	channel c
	ulp set c.0 "on=$1" do=stall
	if [ "$2" = cancel ]; then
		ulp start c kind=sg len=8 bulk=20000 count=4
		ulp_wait c accepted=4
		ulp_wait c.0 actions=1
		ulp cancel c
	else
		ulp start c kind=sg len=8 bulk=20000 count=4 timeout_ms=300
	fi
	ulp_wait c idle=1
	end_is c failed=4 delivered=0
	ulp set c.0 on=nothing
	end_run c kind=mixed len=8 bulk=20000 count=10
	audit c
	end_is c failed=4 delivered=10 disconnected=0
}

# Cancels land at every stage: queued, sent, being read, taken and being answered.
cancel_races() {
	local span

	full_or_brief 40 8
	channel c
	for span in 100 3000 30000; do
		end_run c kind=request len=8 bulk=0,40000 reply_room=40000,0,100 "count=$REPLY" \
			"cancel_us=$((span * FERRY_SLOWDOWN))"
	done
	ulp_wait c cancelled=1
	end_run c kind=request len=8
	end_is c status=0 disconnected=0
	audit c
}

between_nodes "requests carry bulk data" request_bulk 1,4097,200000 0
between_nodes "replies carry bulk data" request_bulk 0 1,4097,200000
between_nodes "both do at once" request_bulk 200000,1,4096 5,70000,4096
between_nodes "a reply may be shorter than its room" short_reply
between_nodes "a reply that is too long is cut, with EOVERFLOW" long_reply
between_nodes "a reply with more bulk data than its room gives EMSGSIZE" reply_exceeds_room
between_nodes "a request times out, and its late reply is dropped" request_times_out
between_nodes "requests that are never answered use nothing up" never_answered
between_nodes "a request is cancelled once" cancel_request
between_nodes "messages are cancelled at a stalled receiver" give_up_stalled recv cancel
between_nodes "messages time out while the receiver has no buffer" give_up_stalled get_buffer timeout
between_nodes "cancelling races with every stage of a request" cancel_races
