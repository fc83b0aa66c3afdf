# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Finds what the kernel and its checkers have reported. It needs no other library and sets no
# globals, so that scripts/vm and the guest's init can use it too.

# kernel_faults <LOG: if the kernel's log reports a fault, prints the first report and succeeds.
kernel_faults() {
	local signs='WARNING:|BUG:|BUG at|^(\[[^]]*\] *)?BUG |Oops|Kernel panic|UBSAN:|ODEBUG:'

	signs+='|general protection fault|rust_kernel: panicked|blocked for more than'
	signs+='|detected stall|INFO: trying to register|waiting for .* to become free'
	# A KUnit case has failed.
	signs+='|^(\[[^]]*\])? *not ok [0-9]'
	grep -aE -m 1 -B 2 -A 90 "$signs"
}

# kernel_leaks: if kmemleak finds leaked objects or cannot scan, prints the report and succeeds.
kernel_leaks() {
	local control=/sys/kernel/debug/kmemleak report

	# kmemleak ignores objects that are younger than 5 seconds, and objects that have changed
	# since the previous scan. So wait, and scan twice.
	sleep 5
	if ! echo scan >"$control" || ! echo scan >"$control"; then
		echo "kmemleak cannot scan"
		return 0
	fi
	report=$(<"$control")
	[ -n "$report" ] && echo "$report" && echo clear >"$control"
}
