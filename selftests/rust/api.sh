#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that each safe call of the Rust API works, that no order of drops touches freed memory or
# leaks, and that the echo pair in Rust works with itself and with the pair in C.
# Set-up: the initial namespace and the namespace far, on one rxe cable. check/ has the cases.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"

cable_up() {
	add_netns far && add_veth '' veth_near 10.0.0.1/24 far veth_far 10.0.0.2/24 &&
		add_rdma '' rxe rxe_near veth_near && add_rdma far rxe rxe_far veth_far
}

runs_the_cases() {
	in_netns far modprobe ferry_rust_check near=10.0.0.1 far=10.0.0.2 silent=10.0.0.3 &&
		rmmod ferry_rust_check && return
	kernel_log | grep ferry_rust_check:
	return 1
}

# echoes SERVER CLIENT
echoes() {
	in_netns far modprobe "$1" && defer rmmod "$1" &&
		modprobe "$2" dest=10.0.0.2 "text=from-$1" count=2 && rmmod "$2" &&
		matches "$(kernel_log | grep "$2: reply" | tail -n 1)" "reply 2: from-$1\$"
}

must cable_up
must load_module rdma_ferry
# Ferry finds the new ports in the background. The paths between them have to stay uncached.
must ktap_run await ferry resolve 10.0.0.1
must ktap_run await in_netns far ferry resolve 10.0.0.2

check "the ULP loads, and so has passed every case" runs_the_cases
while read -r name verdict; do
	check "${name//_/ }" equal "$verdict" passed
done < <(kernel_log | sed -nE 's/.*ferry_rust_check: case (\w+):/\1/p')

check "the Rust client reports a missing server" \
	refuses 'Connection refused' modprobe ferry_rust_echo_client dest=10.0.0.2
check "the Rust client refuses a bad destination" \
	refuses 'Invalid argument' modprobe ferry_rust_echo_client
check "the Rust pair echoes" scoped echoes ferry_rust_echo_server ferry_rust_echo_client
check "the Rust server echoes to the C client" \
	scoped echoes ferry_rust_echo_server ferry_echo_client
check "the C server echoes to the Rust client" \
	scoped echoes ferry_echo_server ferry_rust_echo_client
