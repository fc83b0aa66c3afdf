# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# The scenarios of Ferry's main job, which spine/main-job.sh and demo.sh share. The script that
# sources this file defines `show COMMAND...`, which runs a command that a user would type.

# resolves FILTER DEST: the answer satisfies the jq filter.
resolves() { show ferry resolve --json --dev softib1 "$2" >"$TMP/path" && jq -e "$1" "$TMP/path"; }

equals_saquery() {
	local -A sa
	local field value

	while IFS='=' read -r field value; do sa[$field]=$value; done < <(sa_path 1 2)
	show saquery -C softib1 -p --sgid-to-dgid "$(softib_gid 1)-$(softib_gid 2)" >/dev/null &&
		resolves '.source == "sa"' "$(softib_gid 2)" &&
		equal "$(jq -r '[.sgid, .dgid, .slid, .dlid, .pkey, .sl, .mtu, .rate, .packet_life] | join(" ")' "$TMP/path")" \
			"${sa[sgid]} ${sa[dgid]} ${sa[slid]} ${sa[dlid]} $((sa[pkey])) $((sa[sl])) $((sa[mtu] & 63)) $((sa[rate] & 63)) $((sa[pkt_life] & 63))"
}

comes_from_the_cache() {
	sa_reset && resolves '.source == "cache"' "$(softib_gid 2)" &&
		prints 0 show cat "$softib_controls/softib1/sa_path_requests"
}

resolves_a_name() {
	echo "storage-2 $(softib_gid 2)" >"$TMP/ibacm_hosts.data"
	not ferry resolve storage-2 || return
	ferryd --hosts "$TMP/ibacm_hosts.data" 2>"$TMP/ferryd" &
	defer stop_process $!
	await grep -q ready "$TMP/ferryd" &&
		resolves ".source == \"resolver\" and .dgid == \"$(softib_gid 2)\"" storage-2
}

example_runs() {
	defer remove_module ferry_echo_server
	defer remove_module ferry_echo_client
	show in_netns right modprobe ferry_echo_server &&
		show in_netns left modprobe ferry_echo_client dest=10.0.0.2 text=ahoy &&
		prints 3 grep -c ahoy <(show example_log) &&
		matches "$(show in_netns left ferry path list)" '10.0.0.2 +rxe_l0/1'
}

example_log() { kernel_log | grep ferry_echo_client:; }

pings() {
	show in_netns right ferry set echo on &&
		matches "$(show in_netns left ferry ping -c 3 10.0.0.2)" '3 sent, 3 received'
}

unloads() { show rmmod rdma_ferry && not module_loaded rdma_ferry && prints '' rdma resource show cm_id; }

main_job() {
	must softib_up 3
	must rxe_pair
	must load_module rdma_ferry
	check "a path from OpenSM equals saquery's" equals_saquery
	check "the same path again costs no SA request" comes_from_the_cache
	check "a name resolves through ferryd" scoped resolves_a_name
	check "the C example exchanges messages over rxe" scoped example_runs
	check "a node answers ferry ping" pings
	check "the module unloads cleanly" unloads
}
