#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Channels of different CPUs share no lock for a message, as lockdep's tracepoint shows.
# kernels: debug
# cpus: 4

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"
# shellcheck source=selftests/msg/suite/lib-options.sh
. "$SELFTESTS/msg/suite/lib-options.sh"

cpus=(0 1 2 3)
requests=60
tracing=/sys/kernel/tracing/instances/ferry-locks

# Rust names a lock after the line that makes it. The others are softib's.
trace_up() {
	local filter='name ~ "*.rs:*" || name ~ "*softib*"' name

	for name in cq mr 'qp->handle'; do filter+=" || name == \"&$name->lock\""; done
	if [ ! -d "${tracing%/*}" ]; then
		mount -t tracefs none /sys/kernel/tracing && defer umount /sys/kernel/tracing
	fi
	mkdir "$tracing" && defer rmdir "$tracing" && echo 0 >"$tracing/tracing_on" &&
		echo 0 >"$tracing/options/context-info" &&
		echo "$filter" >"$tracing/events/lock/lock_acquire/filter"
}

# exchange COUNT: each CPU sends requests on its channel, one at a time. They have bulk data in
# frames and by key in turn.
exchange() {
	local cpu starts='' waits=''

	for cpu in "${cpus[@]}"; do
		starts+="${starts:+; }start c$cpu cpu=$cpu kind=request len=64 bulk=0,1000,0,20000"
		starts+=" reply_room=0,0,20000,1000 count=$1 burst=1 parallel=1"
		waits+="${waits:+; }wait c$cpu idle=1 seconds=200"
	done
	ulp "$starts; $waits"
}

# Prints each lock that some CPU took for at least every other request, after the number of such
# CPUs. The session's clock takes each queue's lock too, but only twice a second.
busy_locks() {
	local cpu

	for cpu in "${cpus[@]}"; do
		grep -qx 'overrun: 0' "$tracing/per_cpu/cpu$cpu/stats" || return
		grep -v "^#" "$tracing/per_cpu/cpu$cpu/trace" >"$TMP/locks.$cpu"
	done
	awk -v least=$((requests / 2)) '{ sub(/.*lock_acquire: /, "") }
		++taken[FILENAME, $1] == least { takers[$1]++; name[$1] = $NF }
		END { for (lock in takers) print takers[lock], name[lock] }' "$TMP"/locks.? | sort | uniq -c
}

# traced QUEUES [ARGUMENT...]: sets `locks`, for channels on that many further queues.
traced() {
	local cpu

	for cpu in "${cpus[@]}"; do pinned "c$cpu" $((cpu % $1)) "${@:2}"; done
	await prints $((2 + 2 * $1)) counted queues
	exchange 4
	: >"$tracing/trace"
	echo 1 >"$tracing/events/lock/lock_acquire/enable"
	echo 1 >"$tracing/tracing_on"
	exchange $requests
	echo 0 >"$tracing/tracing_on"
	echo 0 >"$tracing/events/lock/lock_acquire/enable"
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
must wire_up softib
must load_module ferry_check
must trace_up

between_nodes "four channels of four CPUs share no lock" share_nothing
between_nodes "nor do atomic ones" share_nothing atomic=1
between_nodes "four CPUs that send on one queue are seen to share its lock" share_a_queue
