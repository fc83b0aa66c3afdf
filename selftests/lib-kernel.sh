# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What the kernel's checkers have found. Both the tests and scripts/vm ask.

# Reads a kernel log. Succeeds, and prints the first report, if it holds one.
kernel_faults() {
	local signs='WARNING:|BUG:|BUG at|^(\[[^]]*\] *)?BUG |Oops|Kernel panic|UBSAN:|ODEBUG:'

	signs+='|general protection fault|rust_kernel: panicked|blocked for more than'
	signs+='|detected stall|INFO: trying to register|waiting for .* to become free'
	# A KUnit case has failed.
	signs+='|^(\[[^]]*\])? *not ok [0-9]'
	grep -aE -m 1 -B 2 -A 90 "$signs"
}

# Succeeds, and prints them, if kmemleak finds objects that nothing points to.
kernel_leaks() {
	local control=/sys/kernel/debug/kmemleak report

	# It passes over objects younger than 5 seconds, and over those that
	# changed since the scan before.
	sleep 5
	if ! echo scan >"$control" || ! echo scan >"$control"; then
		echo "kmemleak cannot scan"
		return 0
	fi
	report=$(<"$control")
	[ -n "$report" ] && echo "$report" && echo clear >"$control"
}
