# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# The scenarios of Ferry's main job, which spine/main-job.sh and demo.sh share. The script that
# sources this file defines `show COMMAND...`, which runs a command that a user would type, and
# `show_command COMMAND...`, which only presents it.

# shellcheck source=selftests/lib/sockets.sh
. "$SELFTESTS/lib/sockets.sh"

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

# start_shown NETNS INPUT OUTPUT PROGRAM...: starts a user's command with those files as its
# standard input and output, and defers stopping it.
start_shown() {
	show_command in_netns "$1" "${@:4}" '&'
	nsenter --net="/run/netns/$1" "${@:4}" <"$2" >"$3" &
	defer stop_process $!
}

# netcat_carries FD TEXT: a line that is written to the client's input comes out of the server.
netcat_carries() { echo "$2" >&"$1" && await has_line "$2" "$TMP/received"; }

# The cut is of the cable that has both of the connection's addresses, so TCP could not survive it.
rides_out_a_cut() {
	local server client input

	mkfifo "$TMP/input" && start_shown right /dev/null "$TMP/received" ferry run nc -dnl 7000 &&
		server=$! && await listens right 7000 &&
		start_shown left "$TMP/input" /dev/null ferry run nc -nN 10.0.0.2 7000 &&
		client=$! && exec {input}>"$TMP/input" || return
	defer close_fd "$input"
	netcat_carries "$input" 'sent before the cut' && lanes_connected &&
		matches "$(show in_netns left ferry socket)" '10\.0\.0\.2:7000' &&
		show in_netns left ferry lane list || return
	defer heal
	show cut_rail 0 && netcat_carries "$input" 'sent during the cut' && await lane_is_down 0 &&
		show in_netns left ferry lane list && show in_netns left ferry socket || return
	close_fd "$input"
	succeeded "$client" && succeeded "$server" &&
		prints $'sent before the cut\nsent during the cut' show cat "$TMP/received"
}

main_job() {
	must softib_up 3
	must rxe_pair
	must rxe_netem 0
	must load_module rdma_ferry
	check "a path from OpenSM equals saquery's" equals_saquery
	check "the same path again costs no SA request" comes_from_the_cache
	check "a name resolves through ferryd" scoped resolves_a_name
	check "the C example exchanges messages over rxe" scoped example_runs
	check "a node answers ferry ping" pings
	check "the module unloads cleanly" unloads
	must socket_rail 1
	must load_sockets
	check "an unmodified netcat rides out a cut cable" scoped over_ferry 1 rides_out_a_cut
}
