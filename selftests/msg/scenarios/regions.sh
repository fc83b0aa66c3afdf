# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Reads and writes of a region are correct and ordered. An access outside a region's bounds or
# rights, or after its revocation, fails and harms nothing. A signal arrives after the writes before
# it.

# access_fails END ERRNO ARGUMENT...: that read or write fails with the errno, and is not delivered.
access_fails() {
	end_run "$1" "${@:3}"
	end_is "$1" "status=$2" outcome=NOT_DELIVERED
}

# read_and_write OWNER-LAYOUT USER-LAYOUT: the region is too large for one MR.
read_and_write() {
	local size=1100000

	[ "$1" != ragged ] || size=110000
	channel c
	export_region c.0 size=$size seed=1 "layout=$1"
	end_run c kind=read "key=$key" seed=1 bulk=1,7,4095-4097,$((size / 16)) offset=3 \
		stride=$((size * 3 / 16 - 251)) "layout=$2"
	end_run c kind=read "key=$key" seed=1 bulk=$size "layout=$2"
	end_run c kind=write "key=$key" seed=2 bulk=$((size - 2000)) offset=1999 "layout=$2"
	ulp verify c.0 seed=1 len=1999
	ulp verify c.0 seed=2 offset=1999 len=$((size - 2000))
	ulp verify c.0 seed=1 offset=$((size - 1))
	audit_whole c
}

# A region can be read and written while its owner sleeps in a callback.
owner_sleeps() {
	channel c
	export_region c.0 size=50000 seed=1
	ulp "set c.0 on=recv do=sleep; start c from=softirq len=8"
	ulp_wait c.0 actions=1
	ulp start c kind=exchange "key=$key" seed=2 bulk=50000 count=2
	ulp_wait c succeeded=2
	ulp verify c.0 seed=2
	ulp set c.0 on=nothing
	audit_whole c
}

# accesses_keep_order CONTEXT
accesses_keep_order() {
	full_or_brief 120 24
	channel c
	export_region c size=9000
	end_run c.0 "from=$1" kind=exchange "key=$key" bulk=9000 "count=$REPLY" parallel=16
	ulp verify c "seed=$((REPLY / 2 - 1))"
	audit_whole c
}

# If the traffic itself broke a lane, replay would hide that from the audit. So the lanes are
# counted.
traffic_keeps_its_lane() {
	local lanes

	full_or_brief 300 60
	channel c
	lanes=$(counter lanes_started)
	start_traffic c
	end_advances c.0 "$REPLY"
	ulp "stop c; stop c.0"
	audit_whole c
	prints "$lanes" counter lanes_started
}

# Every refusal leaves the memory, the channel, its neighbour and the lane as they were.
accesses_are_refused() {
	local lanes readable writable

	channel c
	channel other
	ulp start other kind=request len=64 bulk=0,2000 count=0 burst=1 gap_us=20000
	lanes=$(counter lanes_started)
	export_region c.0 size=10000 seed=1 access=read
	readable=$key
	export_region c.0 size=10000 seed=1 access=write
	writable=$key
	end_run c kind=read "key=$readable" seed=1 bulk=10000
	end_run c kind=write "key=$writable" seed=1 bulk=1 offset=9999
	end_is c succeeded=2

	access_fails c EACCES kind=write "key=$readable" bulk=100
	access_fails c EACCES kind=read "key=$writable" bulk=100
	access_fails c ERANGE kind=read "key=$readable" bulk=10001
	access_fails c ERANGE kind=write "key=$writable" bulk=2 offset=9999
	access_fails c ERANGE kind=write "key=$writable" bulk=1 offset=10000
	access_fails c ERANGE kind=write "key=$writable" bulk=2 offset=0x100000000
	access_fails c ERANGE kind=write "key=$writable" bulk=2 offset=0xffffffffffffffff
	access_fails c ENOKEY kind=write key=0 bulk=1
	access_fails c ENOKEY kind=write key=0xffffffffffffffff bulk=1
	ulp "verify c.0 key=$readable seed=1; verify c.0 key=$writable seed=1"

	ulp "revoke c.0 key=$readable; revoke c.0 key=$writable"
	ulp_fails ENOKEY revoke c.0 "key=$writable"
	export_region c.0 size=10000 seed=3
	access_fails c ENOKEY kind=read "key=$readable" bulk=100
	access_fails c ENOKEY kind=write "key=$writable" bulk=100
	end_run c kind=read "key=$key" seed=3 bulk=10000
	end_is c status=0 disconnected=0

	end_advances other.0 3
	ulp stop other
	audit_whole other
	prints "$lanes" counter lanes_started
}

key_of_another_channel() {
	channel c
	channel other
	export_region c.0 seed=1
	access_fails other ENOKEY kind=write "key=$key" bulk=1
	access_fails c.0 ENOKEY kind=write "key=$key" bulk=1
	ulp verify c.0 seed=1
}

# The ULP checks that the memory does not change once the revocation has returned.
revoke_under_fire() {
	local round rounds

	full_or_brief 8 2
	rounds=$REPLY
	channel c
	for ((round = 0; round < rounds; round++)); do
		export_region c.0 size=60000
		end_read c
		ulp start c kind=write "key=$key" bulk=60000,100 count=0
		ulp_wait c "succeeded=$((end[succeeded] + round + 1))"
		ulp revoke c.0
		ulp_wait c "failed=$((end[failed] + 1))"
		ulp stop c
		audit c
		end_is c status=ENOKEY disconnected=0
	done
}

revoke_in_callback() {
	channel c
	export_region c.0
	ulp set c.0 on=signal do=revoke
	end_run c kind=write "key=$key" bulk=100 signal=1
	ulp_wait c.0 actions=1
	ulp start c len=8
	ulp_wait c.0 received=1
	access_fails c ENOKEY kind=write "key=$key" bulk=100
}

region_limit() {
	local i keys=()

	channel c
	for i in {0..63}; do
		export_region c.0 size=100 "seed=$i"
		keys+=("$key")
	done
	ulp_fails ENOSPC export c.0
	for i in {0..63..5} 0 63; do end_run c kind=read "key=${keys[i]}" "seed=$i" bulk=100; done
	ulp "revoke c.0 key=${keys[5]}; export c.0"
	audit_whole c
}

signals_follow_writes() {
	channel c
	export_region c.0 size=$((64 * 6000)) seed=1 slice=6000 signal_seed=2
	end_run c kind=write "key=$key" seed=2 bulk=6000 stride=6000 count=64 parallel=16 signal=1
	ulp_wait c.0 bits=0xffffffffffffffff
	audit_whole c
}

signal_follows_failed_write() {
	channel c
	access_fails c ENOKEY kind=write key=0 bulk=1 signal=1
	ulp_wait c.0 bits=1
}

signals_merge() {
	channel c
	ulp "set c.0 on=signal do=sleep; start c kind=signal"
	ulp_wait c.0 actions=1
	end_run c from=hardirq kind=signal count=640
	ulp set c.0 on=nothing
	ulp_wait c.0 bits=0xffffffffffffffff
	end_read c.0
	holds "${end[signals]} < 64"
}

signal_needs_no_window() {
	channel c window=8192 on=recv do=stall
	ulp start c len=1000 count=20
	ulp_wait c full=1
	ulp start c from=irqs_off kind=signal count=3
	ulp_wait c.0 bits=7
	end_is c.0 bits=7 received=0
}

between_nodes "a region of whole pages is read and written" read_and_write pages ragged
between_nodes "a region of ragged entries is read and written" read_and_write ragged shifted
between_nodes "a region is used while its owner sleeps" owner_sleeps
between_nodes "reads and writes keep their order" accesses_keep_order task
between_nodes "also from an interrupt" accesses_keep_order hardirq
between_nodes "writes amid all other traffic cost no lane" traffic_keeps_its_lane
between_nodes "access outside, against and after a region harms nobody" accesses_are_refused
between_nodes "a key is good on its own channel only" key_of_another_channel
between_nodes "nothing lands after a region is revoked" revoke_under_fire
between_nodes "a callback may revoke" revoke_in_callback
between_nodes "the 65th region gives ENOSPC" region_limit
between_nodes "a signal follows the writes before it" signals_follow_writes
between_nodes "also a write that failed" signal_follows_failed_write
between_nodes "signals that pile up are merged" signals_merge
between_nodes "a signal reaches a stalled channel with a full window" signal_needs_no_window
