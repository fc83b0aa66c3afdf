#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the example programs, in C and in Python, reach each other by GID and by name on a
# fabric with no IP, and that an unmodified program uses Ferry between IPoIB addresses.
# Set-up: three softib adapters under OpenSM, and ferryd with a hosts file.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"
. "$SELFTESTS/lib/sockets.sh"

examples=$SELFTESTS/example
socket_netns=('')

c_client=(ferry_socket_client)
c_server=(ferry_socket_server)
python_client=(python3 -IS "$examples/ferry_socket_client.py")
python_server=(python3 -IS "$examples/ferry_socket_server.py")

# start_server PORT PROGRAM...
start_server() { start_in_netns '' "${@:2}" "$1" >/dev/null && await listens '' "$1"; }

# is_answered PEER PORT CLIENT...
is_answered() { over_ferry 1 says 'answer: AHOY$' "${@:3}" "$1" "$2" ahoy; }

echoes_over_ipoib() {
	socket_netns=(ib1 ib2)
	ipoib_up 1 && ipoib_up 2 && await ipoib_reaches 1 2 &&
		start_in_netns ib2 ferry run nc -l 192.0.2.3 7002 >"$TMP/received" </dev/null &&
		await listens ib2 7002 && over_ferry 1 run_in ib1 nc -N 192.0.2.3 7002 <<<ahoy &&
		prints ahoy cat "$TMP/received"
}

must softib_up 3
must load_sockets
must start_server 7000 "${c_server[@]}"
must start_server 7001 "${python_server[@]}"
check "there is no IP on the fabric" not module_loaded ib_ipoib
check "the C client reaches the Python server by GID" \
	is_answered "$(softib_gid 2)" 7001 "${c_client[@]}"
check "a port with no server is refused" \
	refuses 'Connection refused' "${c_client[@]}" "$(softib_gid 2)" 7009 ahoy
check "a GID that is not on the fabric is unreachable" \
	refuses 'No route to host' "${c_client[@]}" fe80::dead 7000 ahoy

echo "alpha $(softib_gid 1)" >"$TMP/hosts"
ferryd_configure '[[provider]]' 'type = "hosts"' 'file = "hosts"'
must ferryd_start
check "the Python client reaches the C server by name" is_answered alpha 7000 "${python_client[@]}"
check "an unknown name is told from a missing server" \
	refuses 'No such file' "${c_client[@]}" omega 7000 ahoy
check "netcat uses Ferry between the IPoIB addresses of two namespaces" scoped echoes_over_ipoib
