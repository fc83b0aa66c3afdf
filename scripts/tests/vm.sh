#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# scripts/vm passes on what a script does, and fails a run that went wrong.
# kernels: stock

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

mkdir -p "$TMP/guest" "$TMP/shared dir"
echo beside >"$TMP/guest/file"
# shellcheck disable=SC2016
FERRY_SHARED="$TMP/shared dir" in_guest '
	printf "[%s]" "$@" "$(id -u)" "$(cat "${0%/*}/file")"
	echo complaint >/dev/stderr
	echo changed >"${0%/*}/file"
	cd "$FERRY_SHARED"
	echo /sys/class/net/* >links
	for name in opensm saquery ib_acme rping ib_send_lat rdma python3 ferry ferryd; do
		command -v $name >/dev/null || echo $name
	done >missing
	modprobe -n -a rdma_ferry softib rdma_rxe siw ib_ipoib 2>>missing
	sleep 1000 &
	exit 7' --share "$TMP/shared dir"
check "the exit status passes through" equal "$status" 7
check "a script runs as root, with its arguments and files" \
	equal "$out" "[an argument][][0][beside]"
check "errors keep their own stream" matches "$err" '(^|[[:space:]])complaint$'
check "the host's files do not change" prints beside cat "$TMP/guest/file"
check "the only link is the loopback" prints /sys/class/net/lo cat "$TMP/shared dir/links"
check "the tools and modules are found" prints "" cat "$TMP/shared dir/missing"

in_guest 'modprobe ferry_fault kind=warning; exit 0'
check "a kernel warning fails the run" ended_with 125 'a warning on request.*reported a fault'

in_guest 'sleep 1000' --timeout 1
check "a hang fails the run" ended_with 124 'the guest hung'

in_guest 'echo exit 0; echo b >/proc/sysrq-trigger'
check "a missing verdict fails the run" ended_with 125 'without a verdict'

run "$top/scripts/vm" --kernel other
check "an unknown kernel is refused" ended_with 1 'choose stock or debug'
run "$top/scripts/vm" "$TMP/absent"
check "a missing script is refused" ended_with 1 'no such script'
run "$top/scripts/vm" --timeout soon
check "a bad number is refused" ended_with 1 'needs a positive number'
