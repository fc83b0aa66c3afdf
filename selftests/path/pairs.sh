#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that for every pair of adapters Ferry gives the record that OpenSM gives to saquery,
# whether the path is fetched, cached or warmed, or asked for through ib_sa. Each costs the expected
# number of SA requests, and many paths in use are refreshed by one request for a table.
# Set-up: 15 softib adapters under OpenSM.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

declare -A oracle

# consult CA: reads the SA's records for all paths from that adapter into `oracle`.
consult() {
	local line record='' dgid

	while read -r line; do
		[[ $line =~ ^([a-z_]+)\.\.+(.*)$ ]] || continue
		record+="${BASH_REMATCH[1]}=${BASH_REMATCH[2]} "
		case ${BASH_REMATCH[1]} in
		dgid) dgid=${BASH_REMATCH[2]} ;;
		preference) oracle[$1,$dgid]=${record% } record='' ;;
		esac
	done < <(saquery -C "softib$1" -t 20000 -p --sgid "${gids[$1]}")
}

# all_match SOURCE [KEY=VALUE...]: every pair's path comes from that source, and equals the SA's
# record.
all_match() {
	local from to

	for from in {0..14}; do
		for to in {0..14}; do
			query "$from" "$to" "${@:2}" && has_fields "$said" "source=$1" &&
				equal "${said% | *}" "${oracle[$from,${gids[to]}]}" || return
		done
	done
}

hit_all() {
	local to

	for to in {0..14}; do query 1 "$to" via=lookup; done
}

renewed_by_table() {
	set_scoped path_ttl_ms 8000 && asker_says 16 warm dev=softib1 && sa_reset && hit_all &&
		await softib_is 1 sa_path_tables -ge 1 && prints 0 sa_count 1 path_gets
}

# Until Ferry has fetched a table, it cannot tell whether 15 paths are a large part of the table.
unknown_table_is_left_alone() {
	set_scoped path_ttl_ms 6000 && set_scoped path_refresh_per_minute 6000 && all_from 1 &&
		sa_reset &&
		hit_all && await softib_is 1 sa_path_gets -ge 15 && prints 0 sa_count 1 path_tables
}

all_from() {
	local to

	for to in {0..14}; do query "$1" "$to" || return; done
}

must softib_up 15
must ferry_up
for ca in {0..14}; do consult "$ca"; done

path_scenario "a table is not fetched to refresh paths while its size is unknown" \
	unknown_table_is_left_alone
must forget_paths
check "each pair costs one request" asks_sa 225 all_match $from_sa
check "and then none" asks_sa 0 all_match $from_cache via=lookup
check "ib_sa gets the same from the cache" asks_sa 0 all_match 0 via=ib_sa
must forget_paths
# The switch has a port too.
check "warming costs one request an adapter" asks_sa 15 asker_says $((15 * 16)) warm
check "and gives the same records" asks_sa 0 all_match $from_cache via=lookup
check "also to stock ULPs with any service ID" asks_sa 0 \
	query_finds "dlid=$(softib_lid 9)" 3 9 via=ib_sa service=0x1060050 qos=3 pkey=0xffff reversible=1
check "the list has them all" prints $((15 * 16)) grep -c '' <(ferry -H path list --given-by sa)
path_scenario "many paths in use are refreshed by one table" renewed_by_table
