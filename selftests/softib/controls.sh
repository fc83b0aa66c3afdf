#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# softib's adapters stall, run short, check GIDs and take other page sizes.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/lib-cases.sh
. "$SELFTESTS/lib-cases.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"

# run CASE: from adapter 1 to adapter 2.
run() { run_case softib_check "$1"; }

drops_a_wrong_gid() { run a_get_for_another_gid_is_dropped && await softib_is 2 wrong_gids = 1; }

# The SA's answer shows that the fabric has run since the stall began.
# stalls CONTROL COUNTER CASE
stalls() {
	local case

	softib_set 1 "$1" 1 || return
	run "$3" &
	case=$!
	await softib_is 1 "$2" -ge 1 && sa_path 1 2 && kill -0 $case &&
		softib_set 1 "$1" 0 && wait $case
}

fails_a_creation() {
	softib_set 1 fail_create_qp 1 && run the_second_qp_is_made && softib_is 1 fail_create_qp = 0
}

takes_another_page_size() {
	echo $((2 * $(getconf PAGESIZE))) >/sys/module/softib/parameters/page_size_cap &&
		softib_present 2 0 && softib_present 2 1 && await softib_active 2 &&
		run a_region_has_double_pages && not run a_read_fetches_a_region
}

must softib_up 3
must load_module softib_check
defer softib_faults_clear

check "a datagram for another GID is dropped" drops_a_wrong_gid
check "CM MADs are withheld, while others pass" stalls stall_cm stalled_mads rdma_cm_connects_by_gid
check "deregistration sleeps" stalls stall_dereg stalled_deregs a_deregistered_key_is_refused
check "the creation of a queue pair fails" fails_a_creation
check "the vector of an offline CPU interrupts the caller" run an_offline_vector_interrupts_the_caller
check "an adapter has another page size" takes_another_page_size
