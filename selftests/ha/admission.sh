#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that rules and keys decide who may connect. Rules for subnets, GIDs and partitions admit
# only what they name, and end the lanes that they no longer admit. Key files must be private, no
# output reveals a key, and require_key admits nobody without one.
# Set-up: two nodes on the rails of lib/ha.sh. They share their keys, so pair/cluster.sh tests nodes
# whose keys differ.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

admit() { until_healed ferry admit clear && ferry admit set "$@"; }

load_keys() { until_healed ferry key clear && ferry key load "$1"; }

shows_rules() {
	prints $'addresses this machine\npartitions any\nkeys 0' ferry admit show
	matches "$(ferry doctor)" 'only this machine is admitted.*ferry admit set --any'
	admit --any
	prints $'addresses any\npartitions any\nkeys 0' ferry admit show
	admit --pkey 2
	matches "$(ferry doctor)" 'warning +admission +the rules name only partitions'
	admit --subnet 10.0.0.0/24,fd00::1 --gid fe80::/64 --pkey 0x8001 --pkey 2
	prints $'addresses 10.0.0.0/24,fd00::1/128,fe80::/64\npartitions 0x0001,0x0002\nkeys 0' ferry admit
	fails_saying 'write 10.0.0.0/24' ferry admit set --subnet 10.0.0.1/24
	fails_saying 'required' ferry admit set
	fails_saying 'the most is 64' ferry admit set --pkey={1..65}
	fails_saying 'CAP_NET_ADMIN' unshare --user --map-root-user --net ferry admit clear
	ferry -j admit show | jq -e '. == { prefixes: ["10.0.0.0/24", "fd00::1/128", "fe80::/64"],
		pkeys: [1, 2], keys: 0, key_required: false }'
}

# admits_only RAIL OTHER-RAIL RULE...: under the rules, RAIL gets a lane and OTHER-RAIL is refused.
admits_only() {
	nodes_on "$1" "$2"
	admit "${@:3}"
	channel c
	exchange_messages c
	lanes_are 1 a state=up
	ulp reset
	nodes_on "$2"
	ulp listen c client=b
	connect_fails EPERM c
}

# The rule lets a dial b, so the refusal has to come from b.
refuses_a_caller() {
	nodes_on rxe0
	admit --subnet 10.0.0.2
	ulp listen c client=b
	connect_fails EPERM c
	ulp_fails ETIME wait c.0 seconds=0
	fails_saying 'cannot ping 10.0.0.2: .*admi(t|ssion)' ferry_at a ping 10.0.0.2
}

# Only admitted partitions connect. Given no P_Key, Ferry chooses a partition that is admitted.
partitions() {
	nodes_on ib0
	admit --pkey 0x8001
	ulp "listen c client=b; connect c client=a to=${address[b]} pkey=0x8001"
	channel_wait c
	exchange_messages c
	connect_fails EPERM d service=c pkey=0xffff
	# Without a hint the SA would choose 0x0001. No port here is in 0x0009.
	admit --pkey 9,2
	channel e
	exchange_messages e
	admit --pkey 9
	connect_fails EPERM f service=c traffic_class=32
}

ends_existing_lanes() {
	nodes_on rxe0 rxe1
	two_busy_lanes
	admit --subnet 10.0.1.0/24
	await lanes_are 1 a state=up channels=2 to=10.0.1.2
	await lanes_are 1 b 'state=@(up|probation)'
	await_load c d
	heal
	lanes_up 2
	stop_load c d
}

# `ferry key` creates private files, and loads no file that another user owns or can access.
key_files() {
	local key

	key=$(<"$TMP/old")
	matches "$key" '^[0-9a-f]{64}$'
	not equal "$key" "$(<"$TMP/new")"
	prints 600 stat -c %a "$TMP/old"
	fails_saying 'exists' ferry key generate "$TMP/old"
	for mode in 640 620 604 602; do
		install -m "$mode" "$TMP/old" "$TMP/open"
		fails_saying "mode is $mode" ferry key load "$TMP/open"
	done
	install -m 600 -o 1000 "$TMP/old" "$TMP/theirs"
	ln -s theirs "$TMP/link"
	fails_saying 'belongs to user 1000' ferry key load "$TMP/link"
	matches "$(ferry admit show)" 'keys 0$'
}

keys_stay_secret() {
	local key

	key=$(<"$TMP/old")
	install -m 600 <(echo "${key}x") "$TMP/typo"
	load_keys "$TMP/both"
	nodes_on rxe0
	channel c
	exchange_messages c
	matches "$(ferry admit show)" 'keys 2$'
	{
		not ferry key load "$TMP/typo"
		not ferry key load "$key"
		ferry -j key load "$TMP/both"
		for command in admit lane peer get stats doctor; do ferry_at a -j "$command"; done
		kernel_log
		grep -rs '' /sys/module/rdma_ferry/parameters || :
	} >"$TMP/said" 2>&1
	grep -q 'line 1: a key is 64' "$TMP/said"
	not grep -i "${key:8:16}" "$TMP/said"
}

# The nodes authenticate with the machine's own key, then with a cluster key, and then with the
# machine's key again. Only the cluster key sets peer_flags.
shows_the_key() {
	nodes_on rxe0
	channel c
	end_is c.0 peer_flags=0
	load_keys "$TMP/old"
	exchange_messages c
	channel d
	end_is d peer_flags=1
	end_is d.0 peer_flags=1
	ferry key clear
	exchange_messages d
	channel e
	end_is e.0 peer_flags=0
}

key_is_required() {
	rmmod ferry_check rdma_ferry
	modprobe rdma_ferry require_key=1
	modprobe ferry_check
	matches "$(ferry admit show)" 'keys 0 required$'
	matches "$(ferry doctor)" 'warning +lane +a key is required'
	nodes_on rxe0
	ulp listen c client=b
	connect_fails EKEYREJECTED early service=c
	load_keys "$TMP/old"
	channel d
	exchange_messages d
}

printf '%s\n' "Default=0x7fff,ipoib: ALL=full;" p{1=0x0001,2=0x0002}": ALL=full;" >"$TMP/partitions"
must rails_up -P "$TMP/partitions"
must load_module ferry_check
must relax_timeouts 10000
must ferry key generate "$TMP/old"
must ferry key generate "$TMP/new"
must install -m 600 <(cat "$TMP/old" "$TMP/new") "$TMP/both"

scenario "ferry admit shows the rules that were set" shows_rules
scenario "a subnet is admitted, and no other" admits_only rxe0 rxe1 --subnet 10.0.0.0/24
scenario "GIDs are admitted, and no others" admits_only ib0 ib1 \
	--gid "${rail_address[a ib0]}" --gid fe80::200:0:0:400/120
scenario "a node refuses a caller that it does not admit" refuses_a_caller
scenario "a partition is admitted, and no other, and Ferry chooses one that is" partitions
scenario "new rules end the lanes that they refuse, and the traffic moves" ends_existing_lanes
scenario "a key file must be root's alone" key_files
scenario "nothing shows a key" keys_stay_secret
scenario "accept sees whether its peer has proved a cluster key" shows_the_key
scenario "require_key admits nobody until a key is loaded" key_is_required
