#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a new channel goes to the node that has the address or name at that moment, while open
# channels stay with their peer. Addresses move on the link and behind a router, also when the old
# owner keeps the address or has just died.
# Set-up: three namespaces with rxe devices on a bridge. The last scenario uses IPoIB on softib.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# The addresses that move. `near` is on the nodes' own link. `routed` is behind a router, so the MAC
# address by which a reaches it never changes.
near=10.0.0.100 routed=10.0.9.100

# host_up NODE NUMBER: creates a namespace on the bridge, with the address 10.0.0.NUMBER. The
# bridge's own interface is the router.
host_up() {
	add_netns "$1" && ip link add "v$1" netns "$1" type veth peer name "p$1" &&
		defer remove_link '' "p$1" && ip link set "p$1" master br0 up &&
		link_up "$1" "v$1" "10.0.0.$2/24" && netem_add "$1" "v$1" &&
		ip -n "$1" route add 10.0.9.0/24 via 10.0.0.254 &&
		add_rdma "$1" rxe "rxe_$1" "v$1" && define_node "$1" "10.0.0.$2" "rxe_$1" "$1"
}

has_gid() { grep -qs "$(printf ':%02x%02x:%02x%02x$' "${@:2}")" "/sys/class/infiniband/rxe_$1/ports/1/gids/"*; }

# take NODE ADDRESS: removes the address from the node.
take() { ip -n "$1" address delete "$2/32" dev "v$1" 2>/dev/null || :; }

# give NODE ADDRESS: adds the address to the node, and directs a's packets for it there.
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

# opens CHANNEL DEST END: a opens a channel to DEST, and the service's end of it is END.
opens() {
	ulp connect "$1" service=s client=a "to=$2" "timeout_ms=$((60000 * FERRY_SLOWDOWN))"
	ulp_wait "$1" connected=1
	ulp_wait "$3" connected=1
}

# start_at DEST: starts the three nodes, and opens the channel `own` to b's fixed address and the
# channel `old` to DEST.
start_at() {
	ulp "client a netns=${netns_fd[a]}; client b netns=${netns_fd[b]}; client c netns=${netns_fd[c]}"
	ulp "listen b client=b service=s; listen c client=c service=s"
	opens own 10.0.0.2 b.0
	opens old "$1" b.1
}

# The channel `old` still works, and still leads to b.
still_with_b() {
	ulp "start old kind=request len=8; start b.1 kind=request len=8"
	audit_whole old b.1
}

# While the address stays with b, a new channel to it starts no new lane.
stays() {
	give b "$routed"
	start_at "$routed"
	read_node_counter lanes_started
	local before=$REPLY
	opens again "$routed" b.2
	read_node_counter lanes_started
	equal "$REPLY" "$before"
}

# moves ADDRESS: the address moves from b to c and back, and each new channel goes to its owner.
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

# This is a split brain: b does not know that c has taken over the address.
is_taken_over() {
	give b "$near"
	start_at "$near"
	give c "$near"
	opens new "$near" c.0
	still_with_b
}

# The new channel has to reach c long before a gives up on b, which takes 20 seconds for b's lanes
# and ten minutes for its channels.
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

# The session has known b only by the address that moves, and its lane to that address is lost.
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

# A node refuses a connection to an address that it has given up. Over IPoIB, rdma_cm delivers a
# connection request by its GID, whatever its IP address is.
left_on_ipoib() {
	ip -n ib2 address add 192.0.2.100/32 dev ib2
	ulp "client a netns=${netns_fd[ib1]}; client b netns=${netns_fd[ib2]}; listen b client=b service=s"
	opens old 192.0.2.100 b.0
	ip -n ib1 neighbour change 192.0.2.100 dev ib1 nud permanent
	ip -n ib2 address delete 192.0.2.100/32 dev ib2
	a=ib2 read_node_counter lanes_refused
	ulp connect new service=s client=a to=192.0.2.100
	a=ib2 await node_counter_exceeds lanes_refused "$REPLY"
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
must relax_timeouts 10000

scenario "while an address stays, a new channel needs no handshake" stays
scenario "an address moves on the link, and back" moves "$near"
scenario "an address moves behind a router, and back" moves "$routed"
scenario "a neighbour takes over an address that its old owner keeps" is_taken_over
scenario "an address moves from a node that has just died" owner_dies
scenario "an address moves with the only lane, and an open channel follows its peer" \
	moves_with_only_lane
scenario "an address that nobody has reaches nobody" has_no_owner

echo "storage ::ffff:10.0.0.2" >"$TMP/hosts"
start_in_netns a ferryd --socket-dir "$TMP" --hosts "$TMP/hosts" 2>"$TMP/ferryd.log"
ferryd=$!
must await grep -q 'ready$' "$TMP/ferryd.log"
scenario "a name is given to another host" name_moves

must softib_up 3
for ca in 1 2; do must ipoib_up $ca && must define_node ib$ca '' '' ib$ca; done
scenario "on IPoIB, a node does not answer for an address that it has given up" left_on_ipoib
