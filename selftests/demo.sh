#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# What `make demo` runs in a guest.

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=selftests/spine/lib-job.sh
. "$SELFTESTS/spine/lib-job.sh"

show() {
	local output status

	note "\$ ${*/#in_netns/ip netns exec}"
	output=$("$@")
	status=$?
	[ -z "$output" ] || { note "$output" && echo "$output"; }
	return $status
}

note "Starting an InfiniBand subnet under OpenSM, and two RoCE nodes"
main_job
