# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# The machine under test: its modules, its kernel log, and the counters of Ferry and the RDMA core.
# Every test that runs in a guest sources this file first. It brings in ktap.sh, kernel-faults.sh,
# net.sh and softib.sh, skips the test unless it runs as root, and fails the test if the kernel logs
# a fault meanwhile.
#
# Globals:
#   tracing  the mount point of tracefs

# shellcheck source=selftests/lib/ktap.sh
. "${BASH_SOURCE[0]%/*}/ktap.sh"
# shellcheck source=selftests/lib/kernel-faults.sh
. "$SELFTESTS/lib/kernel-faults.sh"
# shellcheck source=selftests/lib/net.sh
. "$SELFTESTS/lib/net.sh"
# shellcheck source=selftests/lib/softib.sh
. "$SELFTESTS/lib/softib.sh"

tracing=/sys/kernel/tracing

# module_loaded NAME: the module is loaded.
module_loaded() { [ -e "/sys/module/${1//-/_}/initstate" ]; }

# load_module NAME [PARAMETER...]: loads the module, and defers removing it and the out-of-tree
# modules that it has pulled in.
load_module() {
	local before name rest added=()

	if module_loaded "$1"; then
		[ $# = 1 ] && return
		echo "$1 is loaded already, and would ignore: ${*:2}" >&2
		return 1
	fi
	before=$'\n'$(</proc/modules)
	modprobe "$@"
	local status=$?
	while read -r name rest; do
		[[ $before != *$'\n'"$name "* && ($name = "${1//-/_}" || $rest = *\(*O*\)) ]] &&
			added=("$name" "${added[@]}")
	done </proc/modules
	for name in "${added[@]}"; do defer ktap_unload "$name"; done
	return "$status"
}

# remove_module NAME: removes the module, if it is loaded.
remove_module() { ! module_loaded "$1" || rmmod "$1"; }

ktap_unload() { AWAIT_SECONDS=5 await remove_module "$1" || ktap_broken "cannot remove $1"; }

# run_case MODULE CASE: runs one case of a test module that is built on cases-debugfs.h.
run_case() {
	echo "$2" >"/sys/kernel/debug/$1/run" && return
	kernel_log | grep "$1: " | tail -n 3
	return 1
}

# check_cases MODULE: prints a result for each case that the module lists.
check_cases() {
	local cases name

	mapfile -t cases <"/sys/kernel/debug/$1/cases"
	must test ${#cases[@]} -gt 0
	for name in "${cases[@]}"; do check "${name//_/ }" run_case "$1" "$name"; done
}

# kernel_log: prints what the kernel has logged since the test began.
kernel_log() {
	dmesg | awk -v mark="$ktap_mark" '{ lines[n++] = $0 } index($0, mark) { n = 0 }
		END { for (i = 0; i < n; i++) print lines[i] }'
}

# mount_tracefs: mounts it at $tracing, unless it is there already.
mount_tracefs() { [ -d $tracing/events ] || mount -t tracefs tracefs $tracing; }

# counter NAME [--daemon]: prints a counter of `ferry stats`, or of ferryd.
counter() { [[ $'\n'$(ferry stats "${@:2}") =~ $'\n'$1\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

# counter_is NAME OPERATOR NUMBER [--daemon]: compares that counter, as `test` does.
counter_is() { test "$(counter "$1" "${@:4}")" "$2" "$3"; }

# queue_pairs: prints the number of RC queue pairs. With both nodes on this machine, each queue of a
# lane counts twice.
queue_pairs() { rdma resource show qp | awk '/ type RC / { n++ } END { print n + 0 }'; }

# rdma_resources: prints how many of each RDMA resource there are, over all devices.
rdma_resources() {
	rdma resource show | awk '{ for (i = 3; i < NF; i += 2) sum[$i] += $(i + 1) }
		END { print "pd", sum["pd"], "cq", sum["cq"], "qp", sum["qp"], "mr", sum["mr"],
			"cm_id", sum["cm_id"] }'
}

ktap_judge_kernel() {
	local report

	report=$(kernel_log | kernel_faults) || return 0
	note "$report"
	ktap_result "not ok" "the kernel reported a fault"
}

[ "$EUID" = 0 ] || skip_all "it needs root"
ktap_mark="selftest ${0##*/} starts as process $$ at $EPOCHREALTIME"
echo "<7>$ktap_mark" >/dev/kmsg
defer ktap_judge_kernel
