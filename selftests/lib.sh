# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What every selftest reads first. Documentation/testing.rst lists the functions.

# shellcheck source=selftests/lib-ktap.sh
. "${BASH_SOURCE[0]%/*}/lib-ktap.sh"
# shellcheck source=selftests/lib-kernel.sh
. "$SELFTESTS/lib-kernel.sh"
# shellcheck source=selftests/lib-table.sh
. "$SELFTESTS/lib-table.sh"

module_loaded() { [ -e "/sys/module/${1//-/_}/initstate" ]; }

# load_module NAME [PARAMETER...]: it goes again when the test ends, and so do
# the modules from outside the kernel's tree that it pulled in.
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

# remove_module NAME: unless it is gone already.
remove_module() { ! module_loaded "$1" || rmmod "$1"; }

ktap_unload() { AWAIT_SECONDS=5 await remove_module "$1" || ktap_broken "cannot remove $1"; }

# add_netns NAME
add_netns() { ip netns add "$1" && defer remove_netns "$1" && ip -n "$1" link set lo up; }

remove_netns() { [ ! -e "/run/netns/$1" ] || ip netns delete "$1"; }

# What the kernel has logged since the test began.
kernel_log() {
	dmesg | awk -v mark="$ktap_mark" '{ lines[n++] = $0 } index($0, mark) { n = 0 }
		END { for (i = 0; i < n; i++) print lines[i] }'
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
