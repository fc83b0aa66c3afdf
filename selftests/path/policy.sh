#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that Ferry answers as OpenSM answers ib_sa, for every combination of partition, membership,
# service ID, QoS class and traffic class. Queries with different hints share an entry only while
# QoS is off, and a change of partitions invalidates the affected paths.
# Set-up: five softib adapters with two LIDs each, under an OpenSM with partitions and later with a
# QoS policy. Ferry's responder is off, so that ib_sa gives the SA's own answer.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

# Adapters 1 and 2 share no partition but blue. 3 and 4 are limited members of red.
# 0 and 4 share two whose order depends on the order of their bytes.
cat >"$TMP/partitions" <<END
Default=0x7fff: ALL, SELF=full;
red=0x0001: $(softib_guid 1)=full, $(softib_guid 3)=limited, $(softib_guid 4)=limited;
blue=0x0002: $(softib_guid 1)=full, $(softib_guid 2)=full, $(softib_guid 3)=full;
low=0x0003: $(softib_guid 0)=full, $(softib_guid 4)=full;
high=0x0100: $(softib_guid 0)=full, $(softib_guid 4)=full;
END
cat >"$TMP/qos" <<END
qos-levels
	qos-level
		name: DEFAULT
		sl: 0
	end-qos-level
	qos-level
		name: storage
		sl: 3
	end-qos-level
	qos-level
		name: small
		sl: 5
		mtu-limit: 2
	end-qos-level
end-qos-levels
qos-match-rules
	qos-match-rule
		service-id: 0x1234
		qos-level-name: storage
	end-qos-match-rule
	qos-match-rule
		qos-class: 7
		qos-level-name: small
	end-qos-match-rule
end-qos-match-rules
END

# agrees FROM-CA TO-CA [KEY=VALUE...]: both of Ferry's APIs give the answer that ib_sa gets from the
# SA.
agrees() {
	local expected

	query "$@" via=ib_sa || return
	expected=${said% | *}
	query "$@" via=rec_get && equal "${said% | *}" "$expected" && query "$@" || return
	if [ "$expected" = -EINVAL ]; then
		matches "$said" '^-(EHOSTUNREACH|EADDRNOTAVAIL)$'
	else
		equal "${said% | *}" "$expected"
	fi || ! echo "when asked: $*"
}

partitions_agree() {
	local from to pkey

	for from in 1 2 3 4; do
		for to in 0 1 2 3 4; do
			for pkey in 0 0x7fff 0xffff 0x8001 0x0001 0x8002; do
				agrees $from $to pkey=$pkey reversible=$((to % 2)) || return
			done
		done
	done
}

hints_agree() {
	local hints

	for hints in '' service=0x1234 service=0x99 qos=7 qos=1 tclass=32 'service=0x77 qos=7 tclass=4'; do
		# shellcheck disable=SC2086 # The hints are words.
		agrees 1 2 pkey=0x8002 $hints || return
	done
}

limited_members_have_no_path() {
	query_fails EHOSTUNREACH 3 4 pkey=0x0001 && query_finds pkey=0x1 3 1 pkey=0x0001
}

picks_a_port_and_partition() {
	sm_path=$(sa_path_field dlid 1 2) && asker ask "to=${gids[2]}" "from=${gids[1]}" &&
		has_fields "$said" dev=softib1 pkey=0x8002 "dlid=$sm_path"
}

warmed_paths_serve_any_partition() {
	asks_sa 3 asker_says 7 warm dev=softib1 && asks_sa 0 query_finds pkey=0x8002 1 2 &&
		asks_sa 0 query_finds pkey=0x8001 1 3 && asker warm && partitions_agree
}

hints_share_an_entry() {
	asks_sa 1 query_finds sl=0x0 1 2 service=0x1234 &&
		asks_sa 0 query_finds sl=0x0 1 2 service=0x99 qos=7 tclass=8
}

odd_queries_bypass_the_cache() {
	local expected

	query 1 2 via=ib_sa sl=0 && expected=${said% | *} && query 1 2 &&
		asks_sa 1 query 1 2 via=rec_get sl=0 && equal "${said% | *}" "$expected" &&
		asks_sa 1 query 1 2 via=rec_get sl=0
}

new_partition_invalidates() {
	query_finds pkey=0x8002 1 2 && query_fails EADDRNOTAVAIL 2 1 pkey=0x8001 || return
	sed -i "/^red/s/;/, $(softib_guid 2)=full;/" "$TMP/partitions"
	query_finds pkey=0x8002 2 1 && sm_sweep 0 && await softib_has_pkey 2 0x8001 &&
		await query_finds pkey=0x8001 2 1 && agrees 2 1
}

# The last path runs between the second LIDs of its two ports.
destinations_confirm() {
	query 3 1 pkey=0x0001 && asks_sa 0 query_finds pkey=0x1 3 1 pkey=0x0001 via=rec_get &&
		query 1 3 pkey=0x8001 && asks_sa 0 query_finds pkey=0x8001 1 3 pkey=0x8001 via=rec_get &&
		prints 1 path_preload softib0 "${gids[0]}" $(($(softib_lid 0) + 1)) "${gids[2]}" \
			$(($(softib_lid 2) + 1)) 1 0 &&
		asks_sa 0 query_finds "dlid=$(($(softib_lid 2) + 1))" 0 2 pkey=0xffff via=rec_get
}

# Only the destination's port gets an event, so the path stays cached until its confirmation fails.
destination_leaves_the_partition() {
	query_finds pkey=0x8001 1 4 pkey=0x8001 &&
		sed -i "/^red/s/, $(softib_guid 4)=limited//" "$TMP/partitions" &&
		sm_sweep 0 && await not softib_has_pkey 4 0x0001 && cached 1 4 pkey=0x8001 &&
		query_fails EINVAL 1 4 pkey=0x8001 via=rec_get
}

policy_chooses_the_level() {
	query_finds sl=0x3 1 2 service=0x1234 && query_finds sl=0x0 1 2 service=0x99 &&
		query_finds "sl=0x5 mtu=0x82" 1 2 qos=7 && asks_sa 0 query_finds sl=0x3 1 2 service=0x1234
}

warming_does_not_hide_the_policy() {
	asker warm && query_finds sl=0x3 1 2 service=0x1234 pkey=0x8002
}

must softib_up 5 -P "$TMP/partitions" --lmc 1
must ferry_up responder=0

path_scenario "every pair agrees in every partition" partitions_agree
path_scenario "two limited members have no path" limited_members_have_no_path
path_scenario "with no P_Key, the shared partition is found" picks_a_port_and_partition
path_scenario "warming takes a request a partition, and serves queries with no P_Key" \
	warmed_paths_serve_any_partition
path_scenario "with QoS off, hints are echoed as the SA would" hints_agree
path_scenario "and share one entry" hints_share_an_entry
path_scenario "a query that no key expresses goes to the SA each time" odd_queries_bypass_the_cache
path_scenario "destinations confirm paths of limited members, and between any of their LIDs" \
	destinations_confirm
path_scenario "but not in a partition that they have left" destination_leaves_the_partition
path_scenario "a new partition invalidates the port's paths" new_partition_invalidates

# An SM drops requests during its first sweep.
must admin set sa_timeout_ms 1000
sm_stop 0
must sm_start 0 -P "$TMP/partitions" --lmc 1 -Q -Y "$TMP/qos"
must await_subnet 0
check "the new SA's QoS policy is noticed" await port_shows softib1 'qos on'
must admin set sa_timeout_ms 60000
path_scenario "one service ID gets another SL" policy_chooses_the_level
path_scenario "all hints agree" hints_agree
path_scenario "warmed paths do not hide the policy" warming_does_not_hide_the_policy
