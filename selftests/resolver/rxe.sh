#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that stock librdmacm programs on RoCE, which consult ferryd, still work, and that ferryd
# resolves names to RoCE paths for its own network namespace only.
# Set-up: the namespaces left and right, joined by rxe, with ferryd in left.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

must rxe_pair
must modprobe rdma_ucm
must load_module rdma_ferry

printf '%s\n' '192.0.2.2 both' '10.0.0.2 both' >"$TMP/etc-hosts"
echo 'roce ::ffff:10.0.0.2' >"$TMP/hosts"
ferryd_configure '[[provider]]' 'type = "hosts"' 'file = "hosts"' '[[provider]]' 'type = "dns"'
# shellcheck disable=SC2016 # The variables are the wrapper's.
ferryd_wrapper=(nsenter --net=/run/netns/left env RESOLV_MULTI=on
	unshare --mount bash -c 'mount --bind "$0" /etc/hosts && exec "$@"' "$TMP/etc-hosts")
must ferryd_start

listens() { says LISTEN in_netns "$1" rdma resource show cm_id; }

# pair NETNS 'SERVER' 'CLIENT': runs the server in that namespace and the client in the other. Both
# have to succeed, and to have asked ferryd.
pair() {
	local server client requests status
	# With full preemption, a program that a completion wakes can disconnect before rxe has finished
	# with the packet, and then it or its peer waits for ever. A batch process does not preempt.
	local run=(timeout 100 chrt --batch 0)

	read -ra server <<<"$2" && read -ra client <<<"$3"
	requests=$(counter requests --daemon)
	start_in_netns "$1" "${run[@]}" "${server[@]}"
	status=$!
	await listens "$1" || return
	in_netns "$([ "$1" = left ] && echo right || echo left)" "${run[@]}" "${client[@]}" &&
		wait "$status" && counter_is requests -gt $((requests + 1)) --daemon
}

check "rping asks ferryd, and works" scoped pair right 'rping -s -C 3' 'rping -c -C 3 -V -a 10.0.0.2'
check "so does ucmatose" scoped pair right 'ucmatose -c 2' 'ucmatose -c 2 -s 10.0.0.2'
check "rdma_client, which uses rdma_getaddrinfo's route" \
	scoped pair right rdma_server 'rdma_client -s 10.0.0.2'
check "ib_write_bw -R" scoped pair right 'ib_write_bw -d rxe_r0 -R -F -n 5 -s 64' \
	'ib_write_bw -d rxe_l0 -R -F -n 5 -s 64 10.0.0.2'
check "rping from a namespace that ferryd does not serve" \
	scoped pair left 'rping -s -C 3' 'rping -c -C 3 -V -a 10.0.0.1'

to_right="^10.0.0.2 dev rxe_l0/1 src 10.0.0.1 dmac $(link_mac right veth_r0) "
check "ib_acme gets a RoCE path" \
	says 'dgid: ::ffff:10.0.0.2.*sgid: ::ffff:10.0.0.1' in_netns left ib_acme -f i -d 10.0.0.2
check "a hosts file names a RoCE port" says "$to_right" in_netns left ferry resolve roce
check "of a name's addresses, the one on the fabric is taken" \
	says "$to_right" in_netns left ferry resolve both
check "another namespace has no resolver" \
	refuses 'ferryd is not running' in_netns right ferry resolve roce
check "and its users get nothing from this one" refuses 'another network namespace' \
	in_netns right setpriv --reuid 1000 ferry resolve 10.0.0.1
