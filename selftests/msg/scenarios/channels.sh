# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Channels open in either direction over one lane, each refusal has its errno, and closing completes
# every operation, from either end, in any state and from any callback.

ends_know_each_other() {
	local id

	channel c
	end_is c "peer=${address[$b]}"
	id=${end[peer_id]}
	end_is c.0 "peer=${address[$a]}"
	holds "$id != ${end[peer_id]}"
	exchange_messages c
}

both_directions() {
	channel c
	ulp "listen back client=$a; connect back client=$b to=${address[$a]}"
	channel_wait back
	exchange_messages c
	exchange_messages back
	await prints 2 queue_pairs
}

talks_to_itself() {
	ulp "listen c client=$a; connect c client=$a to=${address[$a]}"
	channel_wait c
	exchange_messages c
	ulp "export c.0 size=9000; start c len=8-200 count=0"
	end_advances c.0
	ulp reconnect c
	end_advances c.0 2000
	ulp stop c
	end_is c.0 "peer=${address[$a]}"
	end_run c from=irqs_off kind=exchange "key=${end[key]}" bulk=9000 count=4
	audit_whole c
	end_is c "peer_id=$(end_read c.0 && echo "${end[peer_id]}")"
}

simultaneous_connect() {
	local round rounds

	full_or_brief 6 2
	rounds=$REPLY
	for ((round = 0; round < rounds; round++)); do
		nodes_up
		ulp "listen x client=$a; listen y client=$b"
		ulp "connect x client=$b to=${address[$a]}; connect y client=$a to=${address[$b]}"
		channel_wait x
		channel_wait y
		exchange_messages x
		exchange_messages y
		await prints 2 queue_pairs
		ulp reset
	done
}

# Each reason for refusing a channel or a service has its own errno.
refusals() {
	connect_fails ECONNREFUSED nobody
	ulp listen picky "client=$b" refuse=1
	connect_fails EACCES picky
	connect_fails ENOENT missing
	connect_fails ECONNREFUSED elsewhere service=picky port=1234
	ulp_fails EEXIST listen twin "client=$b" service=picky
	channel c
	ulp unlisten c
	connect_fails ENOENT late service=c
	exchange_messages c
}

# Nodes may share an address, but not a name or a port number.
other_port() {
	local net=${netns_fd[$b]:+netns=${netns_fd[$b]}}

	channel c
	ulp_fails EEXIST node "$b" "addrs=${address[$b]}" "$net"
	ulp "node twin addrs=${address[$b]} $net; client twin node=twin"
	ulp_fails EADDRINUSE listen taken client=twin
	ulp "node third addrs=${address[$b]} port=1234 $net; client third node=third"
	ulp "listen d client=third; connect d client=$a to=${address[$b]} port=1234"
	channel_wait d
	exchange_messages d
	end_read c
	not end_is d "peer_id=${end[peer_id]}"
}

# A channel in another traffic class gets a lane of its own.
two_classes() {
	channel c
	ulp "listen d client=$b; connect d client=$a to=${address[$b]} traffic_class=32"
	channel_wait d
	exchange_messages c
	exchange_messages d
	prints 4 queue_pairs
}

takes_no_bulk() {
	channel c takes_bulk=0
	end_run c kind=request len=8
	ulp start c kind=sg len=8 bulk=1
	end_fails c EMSGSIZE
	end_fails c.0 EMSGSIZE
	audit c
	end_is c delivered=1
}

# callback_fails recv|get_buffer
callback_fails() {
	channel c
	ulp "set c.0 on=$1 do=fail every=3; start c kind=sg len=8 bulk=100 count=10"
	end_fails c ECONNABORTED
	end_fails c.0 ECONNABORTED
	audit c
	end_is c delivered=2 unknown=0
}

# close_full END OTHER-END: END closes while both windows are full and operations of every kind
# wait.
close_full() {
	local name

	channel c window=8192 on=recv do=stall
	channel other
	for name in c c.0; do
		ulp "export $name; start $name kind=request len=8 bulk=5000 reply_room=5000 count=2"
		ulp_wait "$name" accepted=2
		ulp start "$name" from=softirq len=1000 count=100
	done
	for name in c c.0; do ulp_wait "$name" full=1 actions=1; done
	ulp close "$1"
	end_fails "$2" ESHUTDOWN
	audit c
	end_is "$1" disconnected=0 status=EPIPE delivered=0 unknown=0 buffers_put=1
	end_is "$2" status=EPIPE delivered=0 unknown=0 buffers_put=1
	end_run "$2" len=8
	end_is "$2" refusal=EPIPE
	ulp_fails EPIPE export "$2"
	ulp_fails ENOKEY revoke "$2"
	exchange_messages other
}

close_in_callback() {
	local event

	for event in recv get_buffer sent "done" writable signal; do
		channel "$event" window=8192
		start_traffic "$event"
		ulp "start $event.0 from=softirq len=4096 count=0; set $event.0 on=$event do=close every=3"
		ulp_wait "$event.0" closed=1
		end_fails "$event" ESHUTDOWN
		audit "$event"
		end_is "$event.0" disconnected=0
	done
}

# A channel may be closed while it connects, from `connected` or `disconnected`, and by both ends at
# once.
close_at_either_end_of_life() {
	ulp "listen c client=$b on=connected do=close"
	ulp "connect c client=$a to=${address[$b]} on=disconnected do=close"
	ulp_wait c closed=1
	end_is c error=ESHUTDOWN
	ulp "listen d client=$b; connect d client=$a to=${address[$b]} on=connected do=close"
	end_fails d.0 ESHUTDOWN
	ulp "connect e service=d client=$a to=${address[$b]}; close e"
	channel f
	start_traffic f
	ulp "set f on=recv do=close every=5; set f.0 on=recv do=close every=5"
	ulp_wait f idle=1
	ulp_wait f.0 idle=1
	audit f
}

unregister_busy() {
	ulp client leaver "node=$b"
	ulp "listen c client=leaver; connect c client=$a to=${address[$b]}"
	channel_wait c
	channel other
	start_traffic c
	end_advances c.0
	ulp unregister leaver
	end_fails c ESHUTDOWN
	audit c
	connect_fails ENOENT again service=c
	exchange_messages other
}

between_nodes "each end knows who the other is" ends_know_each_other
between_nodes "channels in both directions share one lane" both_directions
between_nodes "a node talks to itself" talks_to_itself
scenario "nodes that connect to each other at once end with one lane" simultaneous_connect
between_nodes "each reason for a refusal has its errno" refusals
between_nodes "nodes share an address, but not a name or a port number" other_port
between_nodes "another traffic class has its own lane" two_classes
between_nodes "bulk data for an end that takes none gives EMSGSIZE" takes_no_bulk
between_nodes "an error from recv gives ECONNABORTED" callback_fails recv
between_nodes "an error from get_buffer gives ECONNABORTED" callback_fails get_buffer
between_nodes "the client closes with full windows" close_full c c.0
between_nodes "the service closes with full windows" close_full c.0 c
between_nodes "a busy channel is closed from each of its callbacks" close_in_callback
between_nodes "closing while connecting, when disconnected, and from both ends" close_at_either_end_of_life
between_nodes "a client unregisters while busy, and its neighbour goes on" unregister_busy
