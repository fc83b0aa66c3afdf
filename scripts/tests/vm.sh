#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that scripts/vm passes on a script's arguments, output and status, keeps the guest from the
# host's files and network, and fails a run that hangs or gives no verdict. With
# --count-instructions, the same work takes the same time.
# Set-up: stock guests.
#
# kernels: stock
# long: on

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
	cat /proc/cmdline >parameters
	sleep 1000 &
	exit 7' --share "$TMP/shared dir" --append 'one.a=1 one.b=2' --append two.c
check "the exit status passes through" equal "$status" 7
check "a script runs as root, with its arguments and files" \
	equal "$out" "[an argument][][0][beside]"
check "errors keep their own stream" matches "$err" '(^|[[:space:]])complaint$'
check "the host's files do not change" prints beside cat "$TMP/guest/file"
check "the only link is the loopback" prints /sys/class/net/lo cat "$TMP/shared dir/links"
check "the tools and modules are found" prints "" cat "$TMP/shared dir/missing"
check "--append adds to the kernel's parameters" \
	grep -q 'panic_on_warn=1 .* one.a=1 one.b=2 two.c$' "$TMP/shared dir/parameters"

# By the host's clock, the sleep alone would outlast the guest's time limit.
# shellcheck disable=SC2016
in_guest '
	for _ in 1 2 3 4 5 6 7 8 9; do
		began=${EPOCHREALTIME/./}
		for ((i = 0; i < 100; i++)); do :; done
		echo $((${EPOCHREALTIME/./} - began))
	done >/tmp/times
	sort -n /tmp/times | xargs
	sleep 1000
	echo exit 0
	sleep 1000
	echo b >/proc/sysrq-trigger' --count-instructions --timeout 300
check "--count-instructions skips idle time" matches "$out" 'exit 0'
read -r least _ third _ <<<"$out"
check "and the same work takes the same time, to 1%" let "$least > 0 && $third - $least <= $least / 100"
check "a missing verdict fails the run" ended_with 125 'without a verdict'

in_guest 'sleep 1000' --timeout 1
check "a hang fails the run" ended_with 124 'the guest hung'

run "$top/scripts/vm" --kernel other
check "an unknown kernel is refused" ended_with 1 'choose stock or debug'
run "$top/scripts/vm" "$TMP/absent"
check "a missing script is refused" ended_with 1 'no such script'
run "$top/scripts/vm" --timeout soon
check "a bad number is refused" ended_with 1 'needs a positive number'
