#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that programs that were not written for Ferry work under `ferry run`, and that Ferry and
# not TCP carries their connections: CPython's test_socket, fi_pingpong, iperf3, redis with 1,000
# clients, and ssh. Redis and ssh also keep working while each lane in turn loses every packet.
# FERRY_THOROUGH=1 adds CPython's slow cases, and moves more data.
# Set-up: two namespaces joined by two rxe cables.
#
# kernels: stock
# timeout: 600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"

require python3 fi_pingpong iperf3 redis-server redis-benchmark redis-cli ssh sshd

if [ -n "${FERRY_THOROUGH:-}" ]; then
	form=thorough mib=64 seconds=20 requests=100000 pingpong=(-S all -I 10)
else
	form=short mib=2 seconds=2 requests=3000 pingpong=(-S 65536 -I 10)
fi

#
# CPython, libfabric and iperf3
#

# CPython's cases have both ends in one process, so left connects to its own address. A private
# /etc/hosts gives that address the name that the cases use.
run_cpython() {
	echo '10.0.0.1 localhost' >"$TMP/hosts"
	# shellcheck disable=SC2016
	in_netns left unshare --mount --wd="$TMP" \
		sh -c 'mount --bind hosts /etc/hosts && exec "$@"' - ferry run python3 \
		"$SELFTESTS/sockets/cpython_cases.py" 10.0.0.1 fd00::1 $form >"$TMP/passed"
}

cpython_passes() {
	over_ferry 150 run_cpython || return
	note "$(<"$TMP/passed") of CPython's cases passed," \
		"with ${connections[ferry_connects]} connections over Ferry"
	holds "$(<"$TMP/passed") >= 180"
}

# -c checks every byte. FI_PROVIDER keeps libfabric from probing the RDMA devices for its other
# providers.
run_pingpong() {
	local command=(env FI_PROVIDER=tcp fi_pingpong -p tcp -e msg -c "${pingpong[@]}") server

	serve_in right 47592 "${command[@]}" -d veth_r0 && server=$! &&
		says '64k +10 +=10 ' run_in left "${command[@]}" -d veth_l0 10.0.0.2 &&
		succeeded "$server"
}

# One connection is for control, and one for data.
pingpong_passes() { over_ferry 2 run_pingpong; }

# iperf3 does not wait for the last bytes, so its counts are not exact. Any warning spoils the JSON.
run_iperf() {
	local server

	serve_in right 5201 iperf3 --server --one-off && server=$! &&
		json_has '.error == null and .end.sum_received.bytes > 0 and
			.end.sum_received_bidir_reverse.bytes > 0' iperf_client &&
		succeeded "$server"
}

iperf_client() {
	run_in left iperf3 --client fd00::2 --bidir --zerocopy --time $seconds --json 2>&1
}

iperf_passes() { over_ferry 3 run_iperf; }

#
# Redis
#

start_redis() {
	serve_in right 6379 redis-server --port 6379 --unixsocket "$TMP/redis" --protected-mode no \
		--save '' --dir "$TMP" --logfile "$TMP/redis.log"
}

# redis_admin COMMAND...: uses the server's unix socket, so that it adds no connection.
redis_admin() { redis-cli -s "$TMP/redis" "$@"; }

# The server holds back its answers until all clients have asked, since the first clients could
# otherwise finish the benchmark before the last have connected.
run_redis_benchmark() {
	local benchmark

	prints OK redis_admin client pause 600000 write || return
	defer prints OK redis_admin client unpause
	start_in_netns left ferry run redis-benchmark -h 10.0.0.2 -c 1000 -n $requests -q incr hits
	benchmark=$!
	await says $'\nblocked_clients:1000\r' redis_admin info clients &&
		prints OK redis_admin client unpause &&
		AWAIT_SECONDS=$((requests / 25)) succeeded "$benchmark" &&
		prints $requests redis_admin get hits
}

redis_serves_many() { over_ferry 1000 run_redis_benchmark; }

#
# ssh
#

ssh=(ssh -F none -i "$TMP/user_key" -o BatchMode=yes -o "UserKnownHostsFile=$TMP/known_hosts"
	10.0.0.2)

start_sshd() {
	ssh-keygen -q -t ed25519 -N '' -f "$TMP/host_key" &&
		ssh-keygen -q -t ed25519 -N '' -f "$TMP/user_key" && mkdir -p /run/sshd &&
		echo "10.0.0.2 $(<"$TMP/host_key.pub")" >"$TMP/known_hosts" &&
		serve_in right 22 "$(command -v sshd)" -D -f /dev/null -h "$TMP/host_key" \
			-E "$TMP/sshd.log" -o "AuthorizedKeysFile=$TMP/user_key.pub" \
			-o StrictModes=no -o AuthenticationMethods=publickey -o PidFile=none
}

# The file goes to right, and comes back in the same connection.
run_ssh_copy() {
	local sum

	head -c ${mib}M /dev/urandom >"$TMP/file" && sum=$(sha256sum <"$TMP/file") &&
		run_in left "${ssh[@]}" "tee ${TMP@Q}/copy" <"$TMP/file" >"$TMP/returned" &&
		prints "$sum" sha256sum <"$TMP/copy" && prints "$sum" sha256sum <"$TMP/returned"
}

ssh_copies() { over_ferry 1 run_ssh_copy; }

#
# Cuts
#

# feed NAME FORMAT: prints lines with rising numbers until $TMP/stop exists. $TMP/NAME.sent keeps
# a copy.
feed() {
	local number=0 line

	until [ -e "$TMP/stop" ]; do
		# shellcheck disable=SC2059
		printf -v line "$2" $((++number))
		echo "$line" >>"$TMP/$1.sent" && echo "$line" && pause .1 || return
	done
}

# converse NAME FORMAT PROGRAM...: starts a client in left that prints one answer for each line of
# its input. $! is its process ID.
converse() {
	: >"$TMP/$1.sent"
	nsenter --net=/run/netns/left ferry run "${@:3}" < <(feed "$1" "$2") >"$TMP/$1.answers" \
		2>>"$TMP/errors" &
	defer stop_process $!
}

# read_line_count FILE: sets REPLY.
read_line_count() {
	local lines

	mapfile -t lines <"$1" && REPLY=${#lines[@]}
}

has_lines() { read_line_count "$2" && holds "$REPLY >= $1"; }

# advances NAME: the client gets answers to lines that have not been sent yet.
advances() { read_line_count "$TMP/$1.sent" && await has_lines $((REPLY + 3)) "$TMP/$1.answers"; }

# The first cut leaves all traffic on the second lane, so at least the second cut hits both clients.
run_cuts() {
	local redis shell rail

	defer heal
	defer touch "$TMP/stop"
	converse redis 'incrby total %d' redis-cli -h 10.0.0.2 && redis=$! &&
		converse ssh '%08000d' "${ssh[@]}" cat && shell=$! &&
		advances redis && advances ssh || return
	for rail in 0 1; do
		lanes_connected && cut_rail $rail && await lane_is_down $rail && advances redis &&
			advances ssh && heal || return
	done
	touch "$TMP/stop"
	succeeded "$redis" && succeeded "$shell" && prints '' cat "$TMP/errors" &&
		cmp "$TMP/ssh.sent" "$TMP/ssh.answers" &&
		awk '{ print total += $3 }' "$TMP/redis.sent" | cmp - "$TMP/redis.answers"
}

# redis-cli would connect again after an error, so the connections are counted exactly.
cuts_are_survived() {
	over_ferry 2 run_cuts && connections_hold 'ferry_connects == 2' && return
	cat "$TMP/errors"
	return 1
}

must sockets_up
must ulimit -n 4096
check_part "CPython's TCP cases of test_socket pass" cpython_passes
check_part "fi_pingpong checks its data over the tcp provider" pingpong_passes
check_part "iperf3 sends both ways over IPv6" iperf_passes
must start_redis
must start_sshd
check_part "redis-benchmark runs with 1,000 clients" redis_serves_many
check_part "ssh copies a file both ways, with the same checksum" ssh_copies
check_part "redis and ssh go on, with no error, while each lane in turn is cut" cuts_are_survived
