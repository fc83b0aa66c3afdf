#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that softib's controls work, since other tests rely on them. An adapter can stall its CM or
# its deregistrations, fail to create or map resources, drop datagrams for a wrong GID, change its
# speed and page size, and imitate the limits of each real driver.
# Set-up: three adapters under OpenSM, and the module softib_check. Ferry is not loaded.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"

# run CASE: runs a case of softib_check, from adapter 1 to adapter 2.
run() { run_case softib_check "$1"; }

drops_a_wrong_gid() { run a_get_for_another_gid_is_dropped && await softib_is 2 wrong_gids = 1; }

# stalls CONTROL COUNTER CASE: the case blocks while the control is set, and then passes. The SA's
# answer shows that the fabric has kept running during the stall.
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
		softib_present 2 0 && softib_present 2 1 && sm_sweep 0 && await softib_active 2 &&
		run a_region_has_double_pages && not run a_read_fetches_a_region
}

in_use() { cat "$softib_controls"/softib1/{pds,mrs,qps,cqs}; }

# imitates DRIVER: the adapter behaves as that driver, with limits so low that a case can reach
# them.
imitates() {
	local before

	softib_profile 1 "$1" max_pd=6 max_mr=12 max_qp=6 max_cq=6 && before=$(in_use) &&
		softib_set 1 refused_qps 0 && run the_reported_limits_hold &&
		softib_is 1 refused_qps = 3 && run "is_like_$1" && prints "$before" in_use
}

counts_wide_reads() {
	softib_set 1 rc/wide_reads 0 && softib_profile 1 softib max_sge_rd=4 max_sgl_rd=3 &&
		run the_reported_limits_hold && softib_is 1 rc/wide_reads = 1
}

refuses_profiles() {
	local spec

	for spec in mlx6 "hns max_pd" "hns max_pd=-1" "hns max_ah=1"; do
		not softib_profile 1 "$spec" 2>/dev/null || return
	done
}

# The case's own mapping fails, and the write that runs the case returns that errno.
fails_to_map() {
	softib_set 1 fail_map_sg 121 && [[ $(run a_send_arrives 2>&1) = *"Remote I/O error"* ]] &&
		sa_path 1 2 && softib_set 1 fail_map_sg 0 && run a_send_arrives
}

rate_is() { [ "$(sa_path_field rate 1 2)" = "$1" ]; }

# The rates' codes are 3 for 10 Gb/s and 2 for 2.5, under the selector "exactly".
changes_speed() {
	rate_is 0x83 && softib_set 2 speed_mbps 2500 && await rate_is 0x82 &&
		[[ $(softib_port 2 rate) = "2.5 Gb/sec"* ]] && run a_send_arrives &&
		softib_set 2 speed_mbps 10000 && await rate_is 0x83
}

must softib_up 3
must load_module softib_check
defer softib_faults_clear

check "a datagram for another GID is dropped" drops_a_wrong_gid
check "CM MADs are withheld, while others pass" stalls stall_cm stalled_mads rdma_cm_connects_by_gid
check "deregistration sleeps" stalls stall_dereg stalled_deregs a_deregistered_key_is_refused
check "the creation of a queue pair fails" fails_a_creation
check "the vector of an offline CPU interrupts the caller" run an_offline_vector_interrupts_the_caller
with_dma_faults check "the mapping of a scatterlist fails" fails_to_map
check "a port's speed changes its paths' rate" changes_speed
for driver in "${softib_drivers[@]}"; do check "an adapter imitates $driver" imitates "$driver"; done
check "reads beyond max_sgl_rd are counted" counts_wide_reads
check "an unknown driver or limit is refused" refuses_profiles
check "an adapter holds 40,000 PDs, CQs and QPs" run a_connection_works_among_40000_of_everything
check "an adapter has another page size" takes_another_page_size
