#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Partitions, QoS and hints: Ferry answers as OpenSM answers ib_sa.
# kernels: stock

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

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

# agrees FROM TO [KEY=VALUE...]: by both APIs. The responder is off, so ib_sa asks the SA.
agrees() {
	local expected

	path "$@" via=ib_sa || return
	expected=${said% | *}
	path "$@" via=rec_get && equal "${said% | *}" "$expected" && path "$@" || return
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
	fails EHOSTUNREACH 3 4 pkey=0x0001 && finds pkey=0x1 3 1 pkey=0x0001
}

picks_a_port_and_partition() {
	sm_path=$(sa_path_field dlid 1 2) && tell ask "to=${gids[2]}" "from=${gids[1]}" &&
		has "$said" dev=softib1 pkey=0x8002 "dlid=$sm_path"
}

warmed_paths_serve_any_partition() {
	costs 3 says 7 warm dev=softib1 && costs 0 finds pkey=0x8002 1 2 &&
		costs 0 finds pkey=0x8001 1 3 && tell warm && partitions_agree
}

hints_share_an_entry() {
	costs 1 finds sl=0x0 1 2 service=0x1234 && costs 0 finds sl=0x0 1 2 service=0x99 qos=7 tclass=8
}

odd_queries_bypass_the_cache() {
	local expected

	path 1 2 via=ib_sa sl=0 && expected=${said% | *} && path 1 2 &&
		costs 1 path 1 2 via=rec_get sl=0 && equal "${said% | *}" "$expected" &&
		costs 1 path 1 2 via=rec_get sl=0
}

new_partition_invalidates() {
	finds pkey=0x8002 1 2 && fails EADDRNOTAVAIL 2 1 pkey=0x8001 || return
	sed -i "/^red/s/;/, $(softib_guid 2)=full;/" "$TMP/partitions"
	finds pkey=0x8002 2 1 && sm_sweep 0 && await softib_has_pkey 2 0x8001 &&
		await finds pkey=0x8001 2 1 && agrees 2 1
}

# Each end has two LIDs here.
destinations_confirm() {
	path 3 1 pkey=0x0001 && costs 0 finds pkey=0x1 3 1 pkey=0x0001 via=rec_get &&
		path 1 3 pkey=0x8001 && costs 0 finds pkey=0x8001 1 3 pkey=0x8001 via=rec_get &&
		prints 1 path_preload softib0 "${gids[0]}" $(($(softib_lid 0) + 1)) "${gids[2]}" \
			$(($(softib_lid 2) + 1)) 1 0 &&
		costs 0 finds "dlid=$(($(softib_lid 2) + 1))" 0 2 pkey=0xffff via=rec_get
}

# No port but the destination has an event.
destination_leaves_the_partition() {
	finds pkey=0x8001 1 4 pkey=0x8001 && sed -i "/^red/s/, $(softib_guid 4)=limited//" "$TMP/partitions" &&
		sm_sweep 0 && await not softib_has_pkey 4 0x0001 && cached 1 4 pkey=0x8001 &&
		fails EINVAL 1 4 pkey=0x8001 via=rec_get
}

policy_chooses_the_level() {
	finds sl=0x3 1 2 service=0x1234 && finds sl=0x0 1 2 service=0x99 &&
		finds "sl=0x5 mtu=0x82" 1 2 qos=7 && costs 0 finds sl=0x3 1 2 service=0x1234
}

warming_does_not_hide_the_policy() { tell warm && finds sl=0x3 1 2 service=0x1234 pkey=0x8002; }

must softib_up 5 -P "$TMP/partitions" --lmc 1
must ferry_up responder=0

scenario "every pair agrees in every partition" partitions_agree
scenario "two limited members have no path" limited_members_have_no_path
scenario "with no P_Key, the shared partition is found" picks_a_port_and_partition
scenario "warming takes a request a partition, and serves queries with no P_Key" \
	warmed_paths_serve_any_partition
scenario "with QoS off, hints are echoed as the SA would" hints_agree
scenario "and share one entry" hints_share_an_entry
scenario "a query that no key expresses goes to the SA each time" odd_queries_bypass_the_cache
scenario "destinations confirm paths of limited members, and between any of their LIDs" \
	destinations_confirm
scenario "but not in a partition that they have left" destination_leaves_the_partition
scenario "a new partition invalidates the port's paths" new_partition_invalidates

# An SM drops requests during its first sweep.
must admin set sa_timeout_ms 1000
sm_stop 0
must sm_start 0 -P "$TMP/partitions" --lmc 1 -Q -Y "$TMP/qos"
must await_subnet 0
check "the new SA's QoS policy is noticed" await port_shows softib1 'qos on'
must admin set sa_timeout_ms 60000
scenario "one service ID gets another SL" policy_chooses_the_level
scenario "all hints agree" hints_agree
scenario "warmed paths do not hide the policy" warming_does_not_hide_the_policy
