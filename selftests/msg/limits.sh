#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that wrong calls get the errno that the header documents; that the limits on a region's
# size, on channels and on sessions hold, each with its errno; and that 1,100 sleeping callbacks
# block no other callback.
# Set-up: nodes on softib.
#
# kernels: stock
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# The ULP's `misuse` command makes wrong calls and checks their errnos. The channel has to survive.
misuse() {
	channel c
	ulp misuse c
	exchange_messages c
}

no_such_address() {
	ulp "node n addrs=192.0.2.1; client n node=n"
	ulp_fails EADDRNOTAVAIL listen s client=n || ulp_fails ENODEV listen s client=n
}

# Channels that either end has opened count towards the session's limit.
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

	# A channel stops counting towards the limit once both ends have finished closing it.
	ulp close a1
	await reopens to-b
	prints 2 queue_pairs
}

# reopens SERVICE: one more channel to the service connects.
reopens() {
	local name=again$((++tries))

	ulp connect "$name" "service=$1" "client=$a" "to=${address[$b]}" && ulp_wait "$name" connected=1
}

# Channels accepted from two peers count towards one limit. Those that the node opens do not count.
node_limit() {
	ulp "node other addrs=$(softib_gid 0); client other node=other"
	channel c
	ulp "listen back client=$a; connect back client=$b to=${address[$a]}"
	ulp connect d service=c client=other "to=${address[$b]}"
	ulp "wait back connected=1; wait d connected=1"
	connect_fails EMFILE third service=c
	exchange_messages c
	ulp "close d; wait c.1 disconnected=1; close c.1"
	await reopens c
}

# Two peers in two classes make the four sessions that the setting allows.
peer_limit() {
	local port class

	for port in {1..3}; do
		ulp "node n$port addrs=${address[$b]} port=$((2000 + port)); client n$port node=n$port"
		ulp listen "s$port" "client=n$port" service=s
	done
	for port in 1 2; do
		for class in 0 1; do
			ulp connect "c$port-$class" service=s "client=$a" "to=${address[$b]}" \
				"port=$((2000 + port))" "traffic_class=$class"
			ulp_wait "c$port-$class" connected=1
		done
	done
	connect_fails EUSERS outward service=s port=2003
	ulp "listen s client=$a; connect inward service=s client=n3 to=${address[$a]}"
	end_fails inward EUSERS
	end_run c1-0 kind=request len=8
	end_is c1-0 succeeded=1
}

# sleeping_watches FIRST LAST: starts those watches, and waits until the callback of each sleeps.
sleeping_watches() {
	local i watches='' waits=''

	for ((i = $1; i <= $2; i++)); do
		watches+="${watches:+; }watch w$i client=sleeper sleep_ms=100000"
		waits+="${waits:+; }wait w$i events=1 seconds=30"
	done
	ulp "$watches" && ulp "$waits"
}

# More callbacks sleep than one workqueue may have active on a CPU.
many_sleepers() {
	local first status=0

	channel c
	ulp "client sleeper node=$a"
	taskset -cp 0 "$BASHPID"
	for ((first = 0; first < 1100 && status == 0; first += 50)); do
		sleeping_watches "$first" $((first + 49)) || status=1
	done
	((status)) || exchange_messages c
	ulp wake all
	equal "$status" 0
}

largest_region() {
	channel c
	ulp_fails EMSGSIZE export c.0 size=16777217 layout=large
	export_region c.0 size=16777216 layout=large seed=1
	end_run c kind=read "key=$key" seed=1 offset=16777215 bulk=1
	audit_whole c
}

tries=0
must transport_up softib
must load_module ferry_check

between_nodes "wrong calls get the errno that the header names" misuse
scenario "a node cannot listen on an address that no device has" no_such_address
between_nodes "a region may have 16 MiB" largest_region
with_setting session_max_channels 256 between_nodes "a channel too many gives EMFILE" channel_limit
with_setting node_max_accepted 2 between_nodes "so does one more than a node accepts" node_limit
with_setting node_max_peers 4 between_nodes "a session too many gives EUSERS, at either end" peer_limit
between_nodes "1100 callbacks that sleep hold up no other" many_sleepers
