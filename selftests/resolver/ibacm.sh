#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that ferryd can replace ibacm. It reads ibacm's files and honours its options, answers
# ib_acme and librdmacm for every form of source and destination, refuses malformed requests, and
# does not start beside a running ibacm or another ferryd.
# Set-up: four softib adapters under OpenSM, three of them with IPoIB addresses.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

must softib_up 4
must load_module rdma_ferry
# The peer on IPoIB is 192.0.2.4. The initial namespace has interfaces on adapters 0 and 2, and its
# IPv4 routes prefer adapter 0.
must ipoib_up 3
must ip -n ib3 -batch - <<<$'address add 2001:db8::4/64 dev ib3 nodad\naddress add 2001:db8:2::4/64 dev ib3 nodad'
for ca in 0 2; do
	interface=$(grep -l "02:00:00:00:00:00:0$((ca + 1)):01$" /sys/class/net/*/address)
	interface=${interface%/address} interface=${interface##*/}
	must ip -batch - <<-EOF
		address add 192.0.2.$((ca + 1))/24 dev $interface metric $((ca + 1))
		address add 2001:db8:$ca::$((ca + 1))/64 dev $interface nodad
		link set $interface up
	EOF
	must await has_line 1 "/sys/class/net/$interface/carrier"
done
# librdmacm gives up unless some device has user verbs, which softib lacks.
must add_veth '' veth_a 10.0.0.1/24 '' veth_b 10.0.1.1/24
must add_rdma '' rxe rxe_a veth_a
must modprobe rdma_ucm

must ib_acme -O ibacm_opts.cfg -D "$TMP"
sed -i 's/^addr_preload.*/addr_preload acm_hosts/' "$TMP/ibacm_opts.cfg"
printf '%s\n' "alpha $(softib_gid 1)" "beta $(softib_gid 2)" "gamma $(softib_gid 3)" \
	"192.0.2.2 $(softib_gid 1)" >"$TMP/ibacm_hosts.data"
printf '%s\n' 'me softib0 1 default' 'me-too softib2 1 ffff' >"$TMP/ibacm_addr.cfg"
ferryd_configure 'log-level = "info"'
must ferryd_start

# acme_reaches FROM-CA TO-CA ARGUMENT...: ib_acme prints the path between those adapters.
acme_reaches() {
	local sgid slid

	read_address "$1" && sgid=$gid slid=$lid && read_address "$2" &&
		says "dgid: $gid.*sgid: $sgid.*dlid: $lid.*slid: $slid" ib_acme "${@:3}"
}
acme_fails() { matches "$(ib_acme "${@:2}" 2>&1)" "failed: $1"; }

check "the options that ib_acme writes are read, and the dead ones logged" \
	ferryd_logged 'ibacm_opts.cfg:[0-9]+: ignoring sa_depth: '
check "a name, with no source" acme_reaches 0 1 -f n -d alpha
check "a name, from an endpoint of ibacm_addr.cfg" acme_reaches 2 1 -f n -s me-too -d alpha
check "an endpoint's own name" acme_reaches 0 2 -f n -s me -d me-too
check "an address" acme_reaches 0 1 -f i -s 192.0.2.1 -d 192.0.2.2
check "an address, with no source" acme_reaches 0 1 -f i -d 192.0.2.2
check "an address of the hosts file, from one that the routing table would not choose" \
	acme_reaches 2 1 -f i -s 192.0.2.3 -d 192.0.2.2
check "an IPoIB address that no file lists" acme_reaches 0 3 -f i -d 192.0.2.4
check "by IPv6" acme_reaches 0 3 -f i -d 2001:db8::4
check "from another address" acme_reaches 2 3 -f i -s 192.0.2.3 -d 192.0.2.4
check "by IPv6" acme_reaches 2 3 -f i -s 2001:db8:2::3 -d 2001:db8:2::4
check "with both in the form of GIDs" acme_reaches 2 3 -f g -s ::ffff:192.0.2.3 -d ::ffff:192.0.2.4
# As a name, an address goes to the system's resolver, which gives it back.
check "a name that stands for one, from an endpoint" acme_reaches 2 3 -f n -s me-too -d 192.0.2.4
check "by IPv6" acme_reaches 2 3 -f n -s me-too -d 2001:db8:2::4
check "the source's own address" acme_reaches 0 0 -f i -s 192.0.2.1 -d 192.0.2.1
check "a GID" acme_reaches 1 2 -f g -s "$(softib_gid 1)" -d "$(softib_gid 2)"
check "a LID" acme_reaches 1 3 -f l -s "$(softib_lid 1)" -d "$(softib_lid 3)"
check "an unknown name" acme_fails 'No data' -f n -d nowhere.invalid
check "an unknown source" acme_fails 'Cannot assign' -f n -s nobody.invalid -d alpha
check "repeats are answered from the cache" asks_sa 0 acme_reaches 0 1 -f n -d alpha -C 20
check "-v asks the SA" asks_sa 1 says 'SA verification: success' ib_acme -f n -d alpha -v
check "-c does not wait for a miss" acme_fails 'No data' -f n -d gamma -c
check "which is resolved in the background" await resolves_to 3 --cached gamma
check "and is there the next time" acme_reaches 0 3 -f n -d gamma -c

check "endpoints have their names and addresses" \
	says '0x0200000000000100,1,0xffff,1,ferry,me,192.0.2.1' ib_acme -e
# resolves [ENDPOINT]: prints ferryd's count of requests to resolve, as `ib_acme -P` shows it.
resolves() { [[ $(ib_acme -P "$@") =~ ,[0-9]+,([0-9]+), ]] && echo "${BASH_REMATCH[1]}"; }
counts_requests() {
	local all second

	all=$(resolves) && second=$(resolves 2) &&
		ib_acme -f g -s "$(softib_gid 1)" -d "$(softib_gid 2)" -C 3 &&
		ib_acme -f n -d alpha -C 2 &&
		prints $((all + 5)) resolves && prints $((second + 3)) resolves 2
}
check "requests are counted, in all and by endpoint" counts_requests

check "librdmacm gets a path for an address on IPoIB, listed or not, and none for another" prints \
	"192.0.2.2 dgid $(softib_gid 1) dlid $(softib_lid 1)
192.0.2.4 dgid $(softib_gid 3) dlid $(softib_lid 3)
2001:db8::4 dgid $(softib_gid 3) dlid $(softib_lid 3)
10.0.0.9 has no path" python3 -BS "$scripts/getaddrinfo.py" 192.0.2.{2,4} 2001:db8::4 10.0.0.9
must sm_move_lid 0 1 77
check "a LID changes with no notice, and the cache still has the old one" not says 'dlid: 77' ib_acme -f n -d alpha
check "librdmacm gets the new one at its first try" prints "192.0.2.2 dgid $(softib_gid 1) dlid 77" \
	python3 -BS "$scripts/getaddrinfo.py" 192.0.2.2
check "malformed requests are refused" python3 -BS "$scripts/acm.py" malformed
check "there is no TCP listener" not says "pid=$ferryd_pid," ss -Hlntp
check "a second ferryd stops" refuses "another ferryd .pid $ferryd_pid" \
	timeout 60 ferryd -c "$ferryd_config"
check "and leaves the first its sockets" acme_reaches 0 1 -f n -d alpha

dump_routes 5 >"$TMP/ibacm_route.data"
printf '%s\n' 'route_preload none' 'route_preload full_opensm_v1' \
	'acme_plus_kernel_only yes' >"$TMP/ibacm_opts.cfg"
echo "alpha $(softib_gid 1)" >"$TMP/ibacm_hosts.data"
ferryd_configure 'log-level = "debug"'
must ferry path flush
must ferryd_reload
check "route_preload is honoured" asks_sa 0 says 'sl: 5' ib_acme -f n -d alpha
must ip address add 10.5.5.5/32 dev veth_a
must await ferryd_logged 'the ports have changed'
check "a new address on RoCE leaves the paths on InfiniBand" \
	asks_sa 0 says 'sl: 5' ib_acme -f n -d alpha
check "which are not preloaded again" preloaded 4
check "acme_plus_kernel_only is honoured" \
	prints '192.0.2.4 has no path' python3 -BS "$scripts/getaddrinfo.py" 192.0.2.4
check "IPoIB addresses resolve while no file has any address" acme_reaches 0 3 -f i -d 192.0.2.4
ferryd_stop

# The real ibacm exits if InfiniBand has no user verbs. So this holds its socket, as ibacm.socket
# does.
systemd-socket-activate -l /run/ibacm-unix.sock sleep infinity 2>/dev/null &
holder=$!
defer stop_process "$holder"
must await test -S /run/ibacm-unix.sock
check "ferryd stops if ibacm's socket is served" \
	refuses 'ibacm is running.*systemctl disable' timeout 60 ferryd -c "$ferryd_config"
check "and leaves the socket" test -S /run/ibacm-unix.sock
stop_process "$holder"
check "a dead daemon's socket is taken over" ferryd_start
ferryd_stop

# In its TCP modes ibacm has no unix socket, so ferryd has to find it by its PID file.
cp "$(command -v sleep)" "$TMP/ibacm"
"$TMP/ibacm" infinity &
defer stop_process $!
defer rm /run/ibacm.pid
echo $! >/run/ibacm.pid
must await prints ibacm cat "/proc/$!/comm"
check "ferryd stops if the process in ibacm.pid lives" \
	refuses "ibacm is running .pid $!" timeout 60 ferryd -c "$ferryd_config"
