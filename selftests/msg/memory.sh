#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that failed allocations in the message service lose no message and leak no memory. Each
# call either works or returns ENOMEM, a lane returns when memory does, and a channel with a reserve
# keeps working while every allocation fails.
# Set-up: two nodes on each transport, with failslab and fail_page_alloc aimed at rdma_ferry.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"
. "$SELFTESTS/lib/allocations.sh"

block_io() { ulp start "$1" kind=request len=64 bulk=0,70000 reply_room=70000,0 count=8; }

# The channel without a reserve gets stuck, which shows that allocations do fail.
reserve_suffices() {
	channel reserved reserve=1
	channel plain
	fail_allocations 100
	block_io reserved
	block_io reserved.0
	audit_whole reserved

	block_io plain
	block_io reserved
	audit_whole reserved
	ulp_wait plain started=4
	end_is plain completed=0
	injectors_set probability 0
	audit_whole plain
}

reconnects_when_memory_returns() {
	channel c
	start_traffic c
	end_advances c.0 5
	fail_allocations 100
	ulp reconnect c
	await some_failed
	fail_allocations 1
	end_advances c.0 5
	injectors_set probability 0
	ulp "stop c; stop c.0"
	audit_whole c
}

# The last command failed with ENOMEM. On siw it may fail with EADDRINUSE, which TCP returns if it
# has no memory to record a listening port.
lacked_memory() {
	local error

	error=$(<"$ulp_dir/control")
	[[ $transport = siw && $error = "${ulp_constants[EADDRINUSE]}" ]] ||
		equal "$error" "${ulp_constants[ENOMEM]}"
}

# persist COMMAND...: repeats the ULP's command until it works. It may fail only for lack of memory.
persist() { until ulp "$@"; do lacked_memory; done; }

# persist_connect NAME: repeats connecting, and sets `opened` to the name of the channel that opens.
persist_connect() {
	local try

	for ((try = 0; ; try++)); do
		opened=$1$try
		persist listen "$opened" "client=$b"
		ulp connect "$opened" "client=$a" "to=${address[$b]}" || continue
		! ulp_wait "$opened" connected=1 || return 0
		end_read "$opened"
		echo "try $try: errno ${end[error]}"
		holds "$try < 40"
	done
}

# life_with_failures PERCENT: starts nodes, uses a channel and ends them, while that share of
# allocations fails.
life_with_failures() {
	local node opened

	fail_allocations "$1"
	for node in "$a" "$b"; do
		persist node "$node" "addrs=${address[$node]}" "${netns_fd[$node]:+netns=${netns_fd[$node]}}"
		persist client "$node" "node=$node"
	done
	persist_connect c
	channel_wait "$opened"
	exchange_messages "$opened"
	ulp reset
}

lives_with_failures() {
	local percent failed=0

	for percent in 1 2 3; do
		life_with_failures "$percent"
		failed=$((failed + $(failures)))
	done
	holds "$failed > 0"
}

# call_fails SETUP COMMAND: fails each allocation of the ULP's command in turn, and the command has
# to report the lack of memory. It may survive some failures, such as those of kmemleak's
# allocations.
call_fails() {
	local nth left=0 refusals=0 worked

	ulp "$1"
	for ((nth = 1; left == 0; nth++)); do
		worked=1
		echo "$nth" >/proc/self/fail-nth
		echo "$2" 2>/dev/null >"$ulp_dir/control" || worked=0
		read -r left </proc/self/fail-nth
		echo 0 >/proc/self/fail-nth
		refusals=$((refusals + !worked))
		((worked)) || lacked_memory
		ulp "reset; $1"
	done
	holds "$worked && $refusals > 0"
	ulp reset
}

each_call_fails() {
	local node="node n addrs=${address[$b]}"

	call_fails reset "$node"
	call_fails "$node" "client n node=n"
	call_fails reset "client default"
	call_fails "$node; client n node=n" "listen s client=n"
	call_fails "$node; client n node=n" "connect c client=n to=${address[$b]}"
}

listening_fails() {
	local node="node n addrs=${address[$b]} ${netns_fd[$b]:+netns=${netns_fd[$b]}}"

	call_fails "$node; client n node=n" "listen s client=n"
}

[ -d "${injectors[0]}" ] || skip_all "the kernel cannot inject allocation failures"
for name in rxe siw softib; do must transport_up "$name"; done
must load_module ferry_check
must injectors_aim rdma_ferry

scenario "each allocation of each call fails" each_call_fails
transport_use siw
scenario "siw: so does each one for a listening socket" listening_fails
# siw does not survive its own failures: siw_alloc_mr() leaks its page list, and siw_connect()
# hangs up so early that the other side frees its listener, which is still in use.
must injectors_filter reject siw
for name in "${transports[@]}"; do
	transport_use "$name"
	between_nodes "$transport: reserved requests need no memory" reserve_suffices
	injectors_set probability 0
	between_nodes "$transport: a lane comes back when memory does" reconnects_when_memory_returns
	injectors_set probability 0
	scenario "$transport: channels open, work and close while allocations fail" lives_with_failures
	injectors_set probability 0
done
