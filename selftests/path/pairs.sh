#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Every pair of 15 adapters gets the record that OpenSM gives saquery.
# kernels: stock

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

declare -A oracle

# Reads the SA's records from one adapter into $oracle.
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

# all_match SOURCE [KEY=VALUE...]
all_match() {
	local from to

	for from in {0..14}; do
		for to in {0..14}; do
			path "$from" "$to" "${@:2}" && has "$said" "source=$1" &&
				equal "${said% | *}" "${oracle[$from,${gids[to]}]}" || return
		done
	done
}

hit_all() {
	local to

	for to in {0..14}; do path 1 "$to" via=lookup; done
}

renewed_by_table() {
	setting path_ttl_ms 8000 && says 16 warm dev=softib1 && sa_reset && hit_all &&
		await softib_is 1 sa_path_tables -ge 1 && prints 0 sa_count 1 path_gets
}

# Fifteen paths could be few of a table of any size.
unknown_table_is_left_alone() {
	setting path_ttl_ms 6000 && setting path_refresh_per_minute 6000 && all_from 1 && sa_reset &&
		hit_all && await softib_is 1 sa_path_gets -ge 15 && prints 0 sa_count 1 path_tables
}

all_from() {
	local to

	for to in {0..14}; do path "$1" "$to" || return; done
}

must softib_up 15
must ferry_up
for ca in {0..14}; do consult "$ca"; done

scenario "a table is not fetched to renew paths while its size is unknown" unknown_table_is_left_alone
must forget_paths
check "each pair costs one request" costs 225 all_match $from_sa
check "and then none" costs 0 all_match $from_cache via=lookup
check "ib_sa gets the same from the cache" costs 0 all_match 0 via=ib_sa
must forget_paths
# The switch has a port too.
check "warming costs one request an adapter" costs 15 says $((15 * 16)) warm
check "and gives the same records" costs 0 all_match $from_cache via=lookup
check "also to stock ULPs with any service ID" costs 0 \
	finds "dlid=$(softib_lid 9)" 3 9 via=ib_sa service=0x1060050 qos=3 pkey=0xffff reversible=1
check "the list has them all" prints $((15 * 16)) grep -c '' <(ferry -H path list --given-by sa)
scenario "many paths in use are renewed by one table" renewed_by_table
