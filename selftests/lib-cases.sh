# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Runs the cases of a module that is built on cases.h. Source this after lib.sh.

# run_case MODULE CASE
run_case() {
	echo "$2" >"/sys/kernel/debug/$1/run" && return
	kernel_log | grep "$1: " | tail -n 3
	return 1
}

# check_cases MODULE [TITLE-PREFIX]: a result for each case that it lists.
check_cases() {
	local cases name

	mapfile -t cases <"/sys/kernel/debug/$1/cases"
	must test ${#cases[@]} -gt 0
	for name in "${cases[@]}"; do check "${2:-}${name//_/ }" run_case "$1" "$name"; done
}
