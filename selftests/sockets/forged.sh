#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the sockets' service takes nothing on trust from an admitted peer: not the addresses
# in its connect, not their form, and not the size of its messages.
# Set-up: two namespaces joined by two rxe cables. The checking ULP plays the peer, in left.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"

mapped=00000000000000000000ffff
ours=${mapped}0a000001 theirs=${mapped}0a000002 loopback=${mapped}7f000001
public=1b58 private=1b59
no_listener=1 source=5

# dial NAME HEX: connects with that data.
dial() { ulp "connect $1 client=a to=10.0.0.2 service=sockets hex=$2"; }

# is_refused REASON HEX
is_refused() {
	dial "c$((++channels))" "$2"
	end_fails "c$channels" EACCES
	end_is "c$channels" "reason=$1"
}

refuses_forgeries() {
	local channels=0

	default_nodes_up
	is_refused $source "010000001234$public${mapped}0a000063$theirs"
	is_refused $source "010000001234$public$loopback$theirs"
	is_refused $source "010000001234$public$theirs$theirs"
	is_refused $no_listener "010000001234$private$ours$loopback"
	is_refused $no_listener "010000001234$public$ours$loopback"
	is_refused $no_listener "010000001234$public$ours${mapped}0a000063"
	is_refused $no_listener "020000001234$public$ours$theirs"
	is_refused $no_listener "010700001234$public$ours$theirs"
	is_refused $no_listener "010000001234$public$ours"
}

ends_an_oversized_message() {
	default_nodes_up
	dial c "010000001234$public$ours$theirs"
	ulp_wait c connected=1
	ulp start c kind=sg len=8 bulk=$((256 * 1024 + 1)) count=1
	end_fails c ECONNABORTED
}

must sockets_up
must load_module ferry_check
must define_node a 10.0.0.1 rxe_l0 left
must define_node b 10.0.0.2 rxe_r0 right
must serve_in right 7000 nc -dlk 7000
must serve_in right 7001 nc -dlk 127.0.0.1 7001
scenario "forged addresses and malformed connects are refused" refuses_forgeries
scenario "an honest connect is taken, and ended by an oversized message" ends_an_oversized_message
