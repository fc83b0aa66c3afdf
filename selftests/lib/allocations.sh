# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Making a module's allocations fail, by failslab and fail_page_alloc, on the debug kernel. Source
# this file after system.sh.
#
# Globals:
#   injectors  the two injectors' directories in debugfs

injectors=(/sys/kernel/debug/{failslab,fail_page_alloc})
plenty=1000000000

# injectors_set FILE VALUE: writes that control of both injectors.
injectors_set() {
	local injector

	for injector in "${injectors[@]}"; do echo "$2" >"$injector/$1" || return; done
}

# injectors_filter require|reject MODULE: an allocation may fail only if the module's code is, or is
# not, in its call stack.
injectors_filter() {
	local text

	mapfile -t text < <(awk -v module="[$2]" '$2 ~ /^[tT]$/ && $4 == module { print $1 }' \
		/proc/kallsyms | sort | sed -n '1p; $p')
	defer injectors_set "$1-start" "$(<"${injectors[0]}/$1-start")"
	defer injectors_set "$1-end" "$(<"${injectors[0]}/$1-end")"
	injectors_set "$1-start" "0x${text[0]}" && injectors_set "$1-end" "0x${text[1]}"
}

# injectors_aim MODULE: lets only that module's allocations fail, of any size and in any context.
injectors_aim() {
	injectors_filter require "$1" || return
	defer injectors_set probability 0
	injectors_set stacktrace-depth 32 && injectors_set ignore-gfp-wait N &&
		injectors_set verbose 0 && echo 0 >"${injectors[1]}/min-order"
}

# fail_allocations PERCENT: starts to fail that share of them.
fail_allocations() { injectors_set times $plenty && injectors_set probability "$1"; }

# failures: prints how many allocations have failed since fail_allocations was called.
failures() { echo $((2 * plenty - $(<"${injectors[0]}/times") - $(<"${injectors[1]}/times"))); }

# some_failed: at least one has.
some_failed() { (($(failures) > 0)); }
