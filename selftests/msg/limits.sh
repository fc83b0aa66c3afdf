#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Each limit of the message service holds, and has its errno.
# kernels: stock
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

misuse() {
	channel c
	ulp misuse c
	converse c
}

no_such_address() {
	ulp "node n addrs=192.0.2.1; client n node=n"
	ulp_fails EADDRNOTAVAIL listen s client=n || ulp_fails ENODEV listen s client=n
}

channel_limit() {
	local i small="window=8192 depth=1"

	ulp "listen to-b client=$b $small; listen to-a client=$a $small"
	for i in {1..128}; do
		ulp "connect b$i service=to-b client=$a to=${address[$b]} $small"
		ulp "connect a$i service=to-a client=$b to=${address[$a]} $small"
	done
	for i in {1..128}; do ulp "wait b$i connected=1; wait a$i connected=1"; done
	connect_fails EMFILE extra service=to-b
	for i in {1..128}; do ulp start "b$i" kind=request len=8 bulk=100; done
	for i in {1..128}; do ulp_wait "b$i" succeeded=1; done

	# A place is free again once both ends have finished closing.
	ulp close a1
	await reopens to-b
	prints 2 queue_pairs
}

# reopens SERVICE
reopens() {
	local name=again$((++tries))

	ulp connect "$name" "service=$1" "client=$a" "to=${address[$b]}" && ulp_wait "$name" connected=1
}

# Two peers share the limit, and the node's own channels do not count.
node_limit() {
	ulp "node other addrs=$(softib_gid 0); client other node=other"
	channel c
	ulp "listen back client=$a; connect back client=$b to=${address[$a]}"
	ulp connect d service=c client=other "to=${address[$b]}"
	ulp "wait back connected=1; wait d connected=1"
	connect_fails EMFILE third service=c
	converse c
	ulp "close d; wait c.1 disconnected=1; close c.1"
	await reopens c
}

# Four peers in 256 classes make 1024 sessions.
peer_limit() {
	local port class small="window=8192 depth=1"

	for port in {1..5}; do
		ulp "node n$port addrs=${address[$b]} port=$((2000 + port)); client n$port node=n$port"
		ulp listen "s$port" "client=n$port" service=s "$small"
	done
	for port in {1..4}; do
		for class in {0..255}; do
			ulp connect "c$port-$class" service=s "client=$a" "to=${address[$b]}" \
				"port=$((2000 + port))" "traffic_class=$class" "$small"
			ulp_wait "c$port-$class" connected=1
		done
	done
	connect_fails EUSERS outward service=s port=2005
	ulp "listen s client=$a; connect inward service=s client=n5 to=${address[$a]}"
	end_fails inward EUSERS
	end_run c1-0 kind=request len=8
	end_is c1-0 succeeded=1
}

largest_region() {
	channel c
	ulp_fails EMSGSIZE export c.0 size=16777217 layout=large
	region c.0 size=16777216 layout=large seed=1
	end_run c kind=read "key=$key" seed=1 offset=16777215 bulk=1
	audit_whole c
}

tries=0
must wire_up softib
must load_module ferry_check

between_nodes "wrong calls get the errno that the header names" misuse
scenario "a node cannot listen on an address that no device has" no_such_address
between_nodes "a region may have 16 MiB" largest_region
between_nodes "the 257th channel gives EMFILE" channel_limit
with_setting node_max_accepted 2 between_nodes "so does one more than a node accepts" node_limit
if ((FERRY_SLOWDOWN == 1)); then
	between_nodes "the 1025th session gives EUSERS, at either end" peer_limit
fi
