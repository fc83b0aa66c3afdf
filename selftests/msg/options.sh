#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the contracts of channels hold with each flag (atomic, elastic, pipeline, a CPU) and
# each form of memory, and that a request with bulk data in its reply takes one round trip. The
# debug kernel is several times slower, so it runs only the scenarios that depend on locks and
# lifetimes.
# Set-up: two nodes on softib, and at the end on rxe and siw.
#
# kernels: stock debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# keeps_contracts CHANNEL-ARGUMENTS [MEMORY...]: a channel with those flags at both ends carries
# messages and bulk data, serves a region, and survives the replacement of its lane.
keeps_contracts() {
	# shellcheck disable=SC2086
	channel c $1 "${@:2}"
	ulp start c.0 from=hardirq len=4-40,4096
	transfer_bulk c "$small_edges,70000" "${@:2}"
	access_region c "${@:2}"
	reconnect_during_bulk c "${@:2}"
}

# An atomic channel is called in softirq context, and can still refuse messages, stall and close.
# The ULP checks the context of every callback.
atomic() {
	keeps_contracts atomic=1
	ulp_wait c in_softirq=1
	ulp_wait c.0 in_softirq=1
	# A message that is refused in its receive buffer has to be kept.
	ulp "set c.0 on=recv do=bounce every=2; start c len=8-19 burst=1"
	audit_whole c
	ulp "set c.0 do=stall every=1; start c kind=mixed len=8 bulk=20000 count=6"
	end_read c.0
	ulp_wait c accepted=$((end[received] + 3))
	ulp close c.0
	end_fails c ESHUTDOWN
	audit c
}

# Sends a large message, and succeeds if the buffers had to grow for it.
has_to_grow() {
	local full writable

	end_read c || return
	full=${end[full]} writable=${end[writable]}
	end_run c len=4096 count=1 && end_read c && ((end[full] > full && end[writable] > writable))
}

# An elastic channel shrinks after two seconds with no traffic.
idles_and_has_to_grow() { pause 4 && has_to_grow; }

elastic_grows_and_shrinks() {
	channel c elastic=1
	end_run c len=8 count=3 burst=1
	end_is c full=0
	end_run c len=4096 count=20 burst=1
	end_read c
	holds "${end[full]} >= 1 && ${end[full]} < 10 && ${end[writable]} >= 1"
	await idles_and_has_to_grow
	audit_whole c
}

reserve_overrides_elastic() {
	ulp "listen c client=$b reserve=1; connect c client=$a to=${address[$b]} elastic=1"
	channel_wait c
	end_run c kind=request len=4096 bulk=20000 reply_room=20000
	audit_whole c
	end_is c full=0
}

# Without pipeline=1, the ULP would count a second outstanding buffer as a violation.
pipeline_fills_and_closes() {
	channel c pipeline=1 depth=6
	# The receiver's reads wait, so no message is whole yet.
	softib_set 2 rc/hold 1
	ulp start c kind=sg len=8 bulk=20000 count=4
	ulp_wait c.0 buffers_given=2
	ulp "set c.0 on=recv do=stall"
	softib_set 2 rc/hold 0
	ulp_wait c.0 actions=1
	ulp close c.0
	end_fails c ESHUTDOWN
	end_read c.0
	end_is c.0 received=0 "buffers_put=${end[buffers_given]}" "buffers_peak=${end[buffers_given]}"
	end_is c not_delivered=4
	audit c
}

pipeline_stalls() {
	channel c pipeline=1 on=get_buffer do=bounce every=3
	ulp start c kind=sg len=8 bulk=20000,100,70000 count=12 parallel=12
	audit_whole c
	end_is c.0 buffers_given=12 buffers_put=0
}

# The ULP checks the CPU of every callback that may sleep.
pinned_has_a_queue() {
	channel plain
	prints 2 counter queues
	pinned_channel c 1
	await prints 4 counter queues
	transfer_bulk c "$small_edges,70000"
	holds "$(counter mrs) > 0"
	reconnect_during_bulk c
	await prints 4 counter queues
	ulp "destroy $a; destroy $b"
	await prints 0 counter queues
	await prints 0 counter mrs
}

# Memory in pieces too small to register is copied through bounce buffers, and keeps the contracts.
fragments() {
	local bounced

	bounced=$(counter bytes_bounced)
	keeps_contracts '' layout=fragments list=bvec skip=700
	holds "$(counter bytes_bounced) > $bounced"
}

# Whole pages are never copied through bounce buffers, even at the limit of one MR.
around_a_mebibyte() {
	local bounced

	bounced=$(counter bytes_bounced)
	channel c pipeline=1 list=bvec
	transfer_bulk c 1048575-1048577 list=vmalloc
	ulp "set c.0 on=get_buffer do=reconnect; start c kind=request bulk=1048577 reply_room=1048577"
	audit_whole c
	prints "$bounced" counter bytes_bounced
}

# Ferry accepts a struct ferry_op of the size that the first release had.
first_sizes() {
	channel c
	transfer_bulk c 100,20000 first_size=1
}

work_requests() { echo "$(softib_get "$1" rc/reads) reads, $(softib_get "$1" rc/writes) writes"; }

# The replier's send queue is held, so it cannot ask for anything. All that it needs for the replies
# has to come with the requests.
one_round_trip() {
	local depth=8 ca

	pinned_channel c 0 depth=$depth
	await prints 4 counter queues
	transfer_bulk c 65536 count=$depth parallel=$depth
	for ca in 1 2; do softib_set $ca rc/reads 0 && softib_set $ca rc/writes 0; done
	softib_set 2 rc/hold 1
	ulp start c kind=request len=8 reply_room=65536 count=$depth parallel=$depth
	ulp_wait c.0 requests=$((2 * depth))
	# Now the requester cannot send, and yet every reply arrives.
	softib_set 1 rc/hold 1
	softib_set 2 rc/hold 0
	ulp_wait c succeeded=$((2 * depth))
	softib_set 1 rc/hold 0
	audit_whole c
	prints "0 reads, 0 writes" work_requests 1
	prints "0 reads, $depth writes" work_requests 2
}

# holding TITLE FUNCTION: a scenario that holds send queues, which must not look like a dead peer.
holding() {
	with_setting peer_silence_ms 600000 between_nodes "$@"
	softib_faults_clear
}

must transport_up softib
must load_module ferry_check

between_nodes "an atomic channel is called from the completion" atomic
holding "a pipeline takes buffers ahead, and a close gives each back" pipeline_fills_and_closes
between_nodes "a channel of a CPU has a queue of its own, on a new lane too" pinned_has_a_queue
between_nodes "all flags go together, with memory from kmalloc" \
	keeps_contracts "atomic=1 elastic=1 pipeline=1" list=kmalloc layout=ragged skip=1
between_nodes "bio_vecs of 512 bytes are copied" fragments
between_nodes "an elastic channel grows with EAGAIN and writable, and shrinks when idle" \
	elastic_grows_and_shrinks
[[ ${FERRY_KERNEL:-} != debug || -n ${FERRY_THOROUGH:-} ]] || exit 0

between_nodes "it keeps the contracts" keeps_contracts elastic=1
between_nodes "it does not have to grow if the service reserves" reserve_overrides_elastic
between_nodes "a pipeline keeps its order when get_buffer stalls" pipeline_stalls
between_nodes "it takes memory from vmalloc" keeps_contracts pipeline=1 list=vmalloc skip=4097
between_nodes "a scatterlist is used from an offset" keeps_contracts '' layout=shifted skip=9001
between_nodes "whole pages of about 1 MiB are not copied" around_a_mebibyte
between_nodes "an operation may have the size of the first release" first_sizes
holding "replies with bulk data take one round trip, as many as the depth at once" one_round_trip
for ca in 1 2; do
	for counter in overflows rc/rnr_naks rc/access_errors; do
		check "softib$ca has counted no $counter" softib_is "$ca" "$counter" = 0
	done
done

for transport in rxe siw; do
	must transport_up $transport
	between_nodes "$transport: all flags go together, with bio_vecs of 512 bytes" \
		keeps_contracts "atomic=1 elastic=1 pipeline=1" list=bvec layout=fragments skip=700
	between_nodes "$transport: a channel of a CPU has a queue of its own" pinned_has_a_queue
done
