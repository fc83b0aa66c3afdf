#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A new channel goes to whoever has its address now, and open channels stay with their peer.
# kernels: stock

# shellcheck source=selftests/ha/lib.sh
. "$(dirname "$0")/lib.sh"

# One is on the nodes' own link. The other is behind a router, so its link address never changes.
near=10.0.0.100 routed=10.0.9.100

# host_up NODE NUMBER: a namespace on the bridge, whose own interface is the router.
host_up() {
	add_netns "$1" && ip link add "v$1" netns "$1" type veth peer name "p$1" &&
		defer remove_link '' "p$1" && ip link set "p$1" master br0 up &&
		link_up "$1" "v$1" "10.0.0.$2/24" && netem_add "$1" "v$1" &&
		ip -n "$1" route add 10.0.9.0/24 via 10.0.0.254 &&
		add_rdma "$1" rxe "rxe_$1" "v$1" && wire_end "$1" "10.0.0.$2" "rxe_$1" "$1"
}

has_gid() { grep -qs "$(printf ':%02x%02x:%02x%02x$' "${@:2}")" "/sys/class/infiniband/rxe_$1/ports/1/gids/"*; }

take() { ip -n "$1" address delete "$2/32" dev "v$1" 2>/dev/null || :; }

# give NODE ADDRESS
# shellcheck disable=SC2086
give() {
	ip -n "$1" address add "$2/32" dev "v$1"
	until_healed take "$1" "$2"
	await has_gid "$1" ${2//./ }
	case $2 in
	"$routed") ip route replace "$2" via "${address[$1]}" ;;
	*) ip -n a neighbour replace "$2" dev va lladdr "$(link_mac "$1" "v$1")" ;;
	esac
}

# opens CHANNEL DEST END: the new channel is accepted as that end.
opens() {
	ulp connect "$1" service=s client=a "to=$2" "timeout_ms=$((60000 * FERRY_SLOWDOWN))"
	ulp_wait "$1" connected=1
	ulp_wait "$3" connected=1
}

# start_at DEST: a has a channel to b's own address, and one to DEST.
start_at() {
	ulp "client a netns=${netns_fd[a]}; client b netns=${netns_fd[b]}; client c netns=${netns_fd[c]}"
	ulp "listen b client=b service=s; listen c client=c service=s"
	opens own 10.0.0.2 b.0
	opens old "$1" b.1
}

still_with_b() {
	ulp "start old kind=request len=8; start b.1 kind=request len=8"
	audit_whole old b.1
}

stays() {
	give b "$routed"
	start_at "$routed"
	stat_of lanes_started
	local before=$REPLY
	opens again "$routed" b.2
	stat_of lanes_started
	equal "$REPLY" "$before"
}

moves() {
	give b "$1"
	start_at "$1"
	take b "$1"
	give c "$1"
	opens new "$1" c.0
	still_with_b
	take c "$1"
	give b "$1"
	opens back "$1" b.2
}

# As after a split brain: b does not know that it has lost the address.
is_taken_over() {
	give b "$near"
	start_at "$near"
	give c "$near"
	opens new "$near" c.0
	still_with_b
}

# b's lanes are not given up for 20 seconds, and its channels not for ten minutes.
owner_dies() {
	give b "$routed"
	start_at "$routed"
	netem_set b vb loss 100%
	until_healed netem_set b vb
	give c "$routed"
	opens new "$routed" c.0
	end_is old disconnected=0
	netem_set b vb
	still_with_b
}

has_no_owner() {
	give b "$near"
	start_at "$near"
	take b "$near"
	ulp connect new service=s client=a "to=$near" timeout_ms=1500
	ulp_wait new disconnected=1
	end_is new connected=0
	ulp_fails ETIME wait b.2 seconds=0
}

# The session has only ever known b by the address that moves, and the lane to it is lost.
moves_with_only_lane() {
	give b "$near"
	ulp "client a netns=${netns_fd[a]}; client b netns=${netns_fd[b]}; client c netns=${netns_fd[c]}"
	ulp "listen b client=b service=s; listen c client=c service=s"
	opens old "$near" b.0
	take b "$near"
	give c "$near"
	ulp reconnect old
	opens new "$near" c.0
	ulp "start old kind=request len=8; start b.0 kind=request len=8"
	audit_whole old b.0
}

# rdma_cm gives a request over IPoIB to whoever has its GID, whatever its IP address.
left_on_ipoib() {
	ip -n ib2 address add 192.0.2.100/32 dev ib2
	ulp "client a netns=${netns_fd[ib1]}; client b netns=${netns_fd[ib2]}; listen b client=b service=s"
	opens old 192.0.2.100 b.0
	ip -n ib1 neighbour change 192.0.2.100 dev ib1 nud permanent
	ip -n ib2 address delete 192.0.2.100/32 dev ib2
	a=ib2 stat_of lanes_refused
	ulp connect new service=s client=a to=192.0.2.100
	a=ib2 await stat_exceeds lanes_refused "$REPLY"
	ulp_fails ETIME wait b.1 seconds=0
}

names() { [[ $(ferry_at a resolve storage) = *"$1"* ]]; }

name_moves() {
	start_at storage
	echo "storage ::ffff:10.0.0.3" >"$TMP/hosts"
	kill -HUP "$ferryd"
	await names 10.0.0.3
	opens new storage c.0
	still_with_b
}

must ip link add br0 type bridge
defer remove_link '' br0
must link_up '' br0 10.0.0.254/24
echo 1 >/proc/sys/net/ipv4/conf/br0/forwarding
must host_up a 1
must host_up b 2
must host_up c 3
for node in a b c; do must in_netns $node sysctl -qw net.ipv4.conf.{all,v$node}.accept_redirects=0; done
must load_module ferry_check
must patience 10000

trial "while an address stays, a new channel needs no handshake" stays
trial "an address moves on the link, and back" moves "$near"
trial "an address moves behind a router, and back" moves "$routed"
trial "a neighbour takes over an address that its old owner keeps" is_taken_over
trial "an address moves from a node that has just died" owner_dies
trial "an address moves with the only lane, and an open channel follows its peer" moves_with_only_lane
trial "an address that nobody has reaches nobody" has_no_owner

echo "storage ::ffff:10.0.0.2" >"$TMP/hosts"
start_in_netns a ferryd --socket-dir "$TMP" --hosts "$TMP/hosts" 2>"$TMP/ferryd.log"
ferryd=$!
must await grep -q 'ready$' "$TMP/ferryd.log"
trial "a name is given to another host" name_moves

must softib_up 3
for ca in 1 2; do must ipoib_up $ca && must wire_end ib$ca '' '' ib$ca; done
trial "on IPoIB, a node does not answer for an address that it has given up" left_on_ipoib
