#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# `make demo` runs this script in a guest. It runs the scenarios of spine/main-job.sh, and shows
# each command that a user would type together with its output.

. "$(dirname "$0")/lib/system.sh"
. "$SELFTESTS/spine/scenarios/main-job.sh"

show_command() { note "\$ ${*/#in_netns/ip netns exec}"; }

show() {
	local output status

	show_command "$@"
	output=$("$@")
	status=$?
	[ -z "$output" ] || { note "$output" && echo "$output"; }
	return $status
}

note "Starting an InfiniBand subnet under OpenSM, and two RoCE nodes"
main_job
