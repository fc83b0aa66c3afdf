#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves what is particular to InfiniBand. Nodes connect by GID with no IP stack, for one SA request
# or none. Each partition has its own lane. Traffic survives lost acknowledgements, a pulled cable
# and a change of LID, and a change of SL replaces the lane.
# Set-up: two nodes on softib, under an OpenSM with partitions and later with a QoS policy.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

connects_by_gid() {
	not module_loaded ib_ipoib
	sa_reset
	nodes_up
	channel c
	exchange_messages c
	equal "$(sa_count)" 1
}

# The SA's answers about paths are held back, and neither new nodes nor a new lane may need one.
warm_path() {
	nodes_up
	channel c
	ulp reset
	sa_reset
	sa_faults_clear
	sa_fault 1 requests attribute 0x35
	sa_fault 1 requests hold 1
	nodes_up
	channel c
	ulp reconnect c
	exchange_messages c
	softib_is 1 faults/requests/matched = 0
	equal "$(sa_count 2)" 0
}

# The default node listens on every GID, so the other node needs a port number of its own.
default_node() {
	ulp "node $a addrs=${address[$a]} port=1234; client $a node=$a"
	ulp "client default; listen c client=default; listen back client=$a"
	ulp "connect c client=$a to=${address[$b]}"
	ulp "connect back client=default to=${address[$a]} port=1234"
	channel_wait c
	channel_wait back
	exchange_messages c
	exchange_messages back
}

unknown_gid() { connect_fails EHOSTUNREACH c "to=$(softib_gid 9)"; }

# A channel in another partition gets a lane of its own, and one in an absent partition fails.
partitions() {
	channel c
	ulp "listen d client=$b; connect d client=$a to=${address[$b]} pkey=0x8001"
	channel_wait d
	exchange_messages d
	prints 4 queue_pairs
	connect_fails EADDRNOTAVAIL e service=d pkey=0x8002
}

# The messages arrive and are taken, but no acknowledgement of any kind gets back.
acknowledgements_are_lost() {
	channel c
	softib_set 1 rc/timeout_ms 20
	softib_set 2 rc/mute 1
	ulp start c len=100 count=20
	ulp_wait c.0 received=1
	await softib_is 1 rc/timeouts -gt 0
	end_is c completed=0
	softib_set 2 rc/mute 0
	audit_whole c
	end_is c.0 received=20
}

# disturbed_by COMMAND...: traffic that runs during the command goes on afterwards, with nothing
# lost.
disturbed_by() {
	channel c
	softib_set 1 rc/timeout_ms 50
	softib_set 2 rc/timeout_ms 50
	start_traffic c
	end_advances c.0
	"$@"
	end_advances c.0 200
	ulp "stop c; stop c.0"
	audit_whole c
}

# The SA's notice or the adapter's timeouts end the lane, whichever comes first.
cable_is_pulled() {
	lanes_up 1
	softib_plug 2 0
	await lanes_are 0 "$a" state=up
	softib_plug 2 1
}

faults_clear() {
	local ca control

	sa_faults_clear
	for ca in 1 2; do
		for control in mute timeout_ms timeouts; do softib_set "$ca" "rc/$control" 0; done
	done
}

lid_has_moved() {
	end_advances c.0 200
	ulp "stop c; stop c.0"
	audit_whole c
}

before_lid_moves() {
	nodes_up && channel c && softib_set 1 rc/timeout_ms 50 && softib_set 2 rc/timeout_ms 50 &&
		start_traffic c && end_advances c.0
}

# qos_policy SL PACKET-LIFE
qos_policy() {
	printf '%s\n' qos-levels qos-level "name: DEFAULT" "sl: $1" "packet-life: $2" end-qos-level \
		end-qos-levels >"$TMP/qos"
}

sa_says() { (($(sa_path_field "$1" 1 2) % 64 == $2)); }

# path_becomes SL PACKET-LIFE: changes the SA's policy, and makes Ferry fetch the new path.
path_becomes() {
	qos_policy "$@"
	sm_sweep 0
	await sa_says sl "$1"
	await sa_says pkt_life "$2"
	ferry path flush
	ferry resolve "${address[$b]}" --sgid "${address[$a]}"
}

has_new_lane() { (($(counter lanes_started) > $1)); }

# A new packet lifetime leaves the lane alone, and a new SL replaces it.
path_changes() {
	local before

	channel c
	before=$(counter lanes_started)
	path_becomes 0 17
	exchange_messages c
	equal "$(counter lanes_started)" "$before"
	path_becomes 1 17
	await has_new_lane "$before"
	exchange_messages c
}

printf '%s\n' "Default=0x7fff,ipoib: ALL=full;" "p1=0x0001: ALL=full;" >"$TMP/partitions"
must transport_up softib -P "$TMP/partitions"
must load_module ferry_check

scenario "nodes connect by GID with no IP stack, and one SA query" connects_by_gid
scenario "with the path cached, connecting asks the SA nothing" warm_path
faults_clear
scenario "the default node listens and connects by GID" default_node
between_nodes "a GID that the SA does not know gives EHOSTUNREACH" unknown_gid
between_nodes "a channel in another partition has its own lane" partitions
between_nodes "messages whose acknowledgements are lost arrive once" acknowledgements_are_lost
faults_clear
between_nodes "traffic goes on after a cable was pulled" disturbed_by cable_is_pulled
faults_clear

# OpenSM has to be a child of this shell, so it is restarted outside a scenario.
must before_lid_moves
qos_policy 0 16
must sm_move_lid 0 2 77 -P "$TMP/partitions" -Q -Y "$TMP/qos"
scenario "traffic goes on after the peer's LID has changed" lid_has_moved
faults_clear
between_nodes "a new SL replaces a lane, and a new packet lifetime does not" path_changes
