#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that channels on different CPUs share no lock when they send a message. It traces lockdep's
# lock_acquire while four CPUs send requests, and fails if two CPUs each take the same lock for half
# of their requests. As a control, four channels on one queue have to share that queue's lock.
# Set-up: two nodes on softib.
#
# kernels: debug
# cpus: 4

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

cpus=(0 1 2 3)
requests=60
instance=/sys/kernel/tracing/instances/ferry-locks

# Traces only Ferry's and softib's locks. Rust names a lock after the source line that creates it.
trace_up() {
	local filter='name ~ "*.rs:*" || name ~ "*softib*"' name

	for name in cq mr 'qp->handle'; do filter+=" || name == \"&$name->lock\""; done
	if [ ! -d "${instance%/*}" ]; then
		mount -t tracefs none /sys/kernel/tracing && defer umount /sys/kernel/tracing
	fi
	mkdir "$instance" && defer rmdir "$instance" && echo 0 >"$instance/tracing_on" &&
		echo 0 >"$instance/options/context-info" &&
		echo "$filter" >"$instance/events/lock/lock_acquire/filter"
}

# exchange COUNT: each CPU sends COUNT requests on its channel, one at a time. Their bulk data
# travels alternately in frames and by RDMA.
exchange() {
	local cpu starts='' waits=''

	for cpu in "${cpus[@]}"; do
		starts+="${starts:+; }start c$cpu cpu=$cpu kind=request len=64 bulk=0,1000,0,20000"
		starts+=" reply_room=0,0,20000,1000 count=$1 burst=1 parallel=1"
		waits+="${waits:+; }wait c$cpu idle=1 seconds=200"
	done
	ulp "$starts; $waits"
}

# Finds the locks that some CPU took for at least half of its requests, and prints lines of
# "NUMBER-OF-LOCKS NUMBER-OF-SUCH-CPUS NAME". The session's timer takes each queue's lock too, but
# only twice a second.
busy_locks() {
	local cpu

	for cpu in "${cpus[@]}"; do
		grep -qx 'overrun: 0' "$instance/per_cpu/cpu$cpu/stats" || return
		grep -v "^#" "$instance/per_cpu/cpu$cpu/trace" >"$TMP/locks.$cpu"
	done
	awk -v least=$((requests / 2)) '{ sub(/.*lock_acquire: /, "") }
		++taken[FILENAME, $1] == least { takers[$1]++; name[$1] = $NF }
		END { for (lock in takers) print takers[lock], name[lock] }' "$TMP"/locks.? | sort | uniq -c
}

# traced QUEUES [ARGUMENT...]: traces four channels on that many additional queues, and sets `locks`
# to the output of busy_locks.
traced() {
	local cpu

	for cpu in "${cpus[@]}"; do pinned_channel "c$cpu" $((cpu % $1)) "${@:2}"; done
	await prints $((2 + 2 * $1)) counter queues
	exchange 4
	: >"$instance/trace"
	echo 1 >"$instance/events/lock/lock_acquire/enable"
	echo 1 >"$instance/tracing_on"
	exchange $requests
	echo 0 >"$instance/tracing_on"
	echo 0 >"$instance/events/lock/lock_acquire/enable"
	locks=$(busy_locks)
	echo "$locks"
	for cpu in "${cpus[@]}"; do audit_whole "c$cpu"; done
}

share_nothing() {
	traced 4 "$@"
	# The trace has both ends of every channel, queue and CQ, each taken by one CPU.
	matches "$locks" ' 8 1 [^ ]*msg/channel\.rs'
	matches "$locks" ' 8 1 [^ ]*msg/queue\.rs'
	matches "$locks" ' 8 1 &cq->lock'
	equal "$(awk '$2 != 1' <<<"$locks")" ''
}

share_a_queue() {
	traced 1 atomic=1
	matches "$locks" ' 4 [^ ]*msg/queue\.rs'
}

(($(nproc) >= ${#cpus[@]})) || skip_all "it needs ${#cpus[@]} CPUs"
[ -e /proc/lockdep ] || skip_all "it needs lockdep"
must transport_up softib
must load_module ferry_check
must trace_up

between_nodes "four channels of four CPUs share no lock" share_nothing
between_nodes "nor do atomic ones" share_nothing atomic=1
between_nodes "four CPUs that send on one queue are seen to share its lock" share_a_queue
