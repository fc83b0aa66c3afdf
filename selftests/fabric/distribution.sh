#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that snapshots reach a node through two tiers of nginx with the shipped configuration, and
# over HTTPS; that what they cover costs the SA nothing; that a node does without a mirror, a
# collector or both; and that a tenant reads only its own partition.
# Set-up: a fat tree of 16 hosts with a QoS policy. The collectors are apart from the node's ferryd.
#
# kernels: stock
# timeout: 600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/fabric.sh"
. "$SELFTESTS/lib/path.sh"

tier2="'http://127.0.0.1:8472/primary', 'http://127.0.0.1:8472/standby/'"
# Each query is answered in time, however slow the guest.
settings=(resolver_timeout_ms=20000 sa_notices=1)

# shellcheck disable=SC2119 # The daemon needs no more options.
node_start() { ferryd_configure "$(provider_table "$@" 'poll-ms = 300')" && ferryd_start; }
node_restart() { ferryd_stop && rmmod rdma_ferry && modprobe rdma_ferry "${settings[@]}" && node_start "$@"; }
start_primary() { collector_start primary 0 'routing = "ftree"' "$(policy_table)"; }
requests() { grep -cE "$2" "$fabric/$1.nginx/requests"; }
has_requests() { (($(requests "$@") > 0)); }
from_snapshot() { ferry path flush && node_asks_sa 0 says 'source resolver' node_resolves "$@"; }

must fabric_up fat-tree 16 ftree "${with_policy[@]}"
must make_keys
must load_module rdma_ferry "${settings[@]}"
must tiers_up
must start_primary
must await collector_logged primary published

boots() { node_start "$tier2" && oracle --kernel-only; }
check "a node starts and resolves every host, with any hints, and asks the SA for no path" \
	node_asks_sa 0 boots
check "it resolves names" node_asks_sa 0 says "^$(host_gid 5) " ferry resolve --dev softib1 node5
check "it asks for the head on a condition" await has_requests tier2 '/head HTTP/1.1" 304'
check "it fetches one table for each of its two partitions" prints 2 requests tier2 '\.paths'
check "ferry doctor has no complaint of it" not says 'snapshots provider' ferry doctor

renews() {
	local before

	before=$(counter path_refreshed) && ferry set path_ttl_ms 1000 &&
		defer ferry set path_ttl_ms 900000 && ferry path flush && await is_renewed $((before + 1))
}
is_renewed() { node_resolves 5 && counter_is path_refreshed -gt "$1"; }
check "a path in use is renewed, but not from the SA" node_asks_sa 0 scoped renews

# A stock ULP that asks for a path again may have seen that path fail.
asks_again() { pause .1 && query_finds "dgid=${gids[2]}" 1 2 via=rec_get; }
is_rechecked_only_without_ferryd() {
	start_admin && load_module ferry_asker && set_scoped path_recheck_ms 100 &&
		node_asks_sa 0 asks_again && node_asks_sa 0 asks_again && ferryd_stop &&
		cached 1 2 && node_asks_sa 1 asks_again
}
check "the SA rechecks a stock ULP's path only once ferryd has gone" scoped is_rechecked_only_without_ferryd
must node_start "$tier2"

must softib_change "describe $(host_port 5) newname mlx5_0"
check "a new name arrives" await says "^$(host_gid 5) " ferry resolve --dev softib1 newname
check "and the old one is withdrawn" refuses 'does not know' ferry resolve --dev softib1 node5

# The first path is from the SA itself, and the second from the snapshot.
moves() {
	node_resolves 6 --fresh && node_resolves 6 --service-id 0x1060016 && sa_reset &&
		fabric_move_lid 6 200 && await says ' dlid 200 ' node_resolves 6 &&
		says ' dlid 200 .* sl 8 ' node_resolves 6 --service-id 0x1060016
}
check "a LID that changes with no notice replaces cached paths of either source" moves
must await_subnet 0

# `ferry path flush` with a GID is an event, as a notice or a reported failure is.
must kill -STOP "${collector_pid[primary]}"
must ferry path flush "$(host_gid 7)"
check "a snapshot that is older than an event is not used for that path" \
	node_asks_sa 1 says 'source sa' node_resolves 7
check "but for the others" await from_snapshot 8
must kill -CONT "${collector_pid[primary]}"
check "a newer snapshot counts again" await from_snapshot 7

# With the collector stopped, the head is gone and every cache has forgotten it.
survives_alone() {
	node_restart "'http://127.0.0.1:9/'" && from_snapshot 8 &&
		says 'the snapshots provider: http://127.0.0.1:9/' ferry doctor
}
check "after a reboot with no mirror, the node has its last snapshot" survives_alone

# A file that is cut short, as by a cache or a copy that was killed in mid-write.
cut_short() {
	local file

	rm -r "$fabric/cache" && cp -r "$fabric/primary" "$fabric/copy" || return
	for file in "$fabric"/copy/default/*/*.paths; do truncate -s -9 "$file"; done
	node_restart "'$fabric/copy'" && says 'source sa' node_resolves 8 &&
		counter_is snapshot_refusals -gt 0 --daemon
}
check "a truncated snapshot is refused, and the SA is asked" cut_short
takes_the_next() { node_restart "'http://127.0.0.1:9', '$fabric/copy', $tier2" && from_snapshot 8; }
check "a dead mirror and a damaged one are passed over" takes_the_next

# The second cache passes on 100 bytes a second, so the first is killed while it has half a file.
survives_a_killed_cache() {
	ferryd_stop && rm -r "$fabric/cache" &&
		cache_start slow 8473 8471 's|location / {|& limit_rate 100;|' &&
		cache_start victim 8474 8473 's/proxy_http_version/proxy_buffering off; &/' || return
	ferryd_configure "$(provider_table "'http://127.0.0.1:8474/primary', $tier2")"
	ferryd_spawn --config "$ferryd_config"
	await has_requests tier1 'hosts' && await is_transferring && kill -KILL "${nginx_pid[victim]}" &&
		await ferryd_logged ready && await from_snapshot 8
}
is_transferring() { ss -Htni 'dport = :8473' | grep -qE 'bytes_received:([5-9][0-9]{2}|[0-9]{4})'; }
check "a cache is killed in mid-transfer" survives_a_killed_cache

is_a_tenant() {
	cache_start tenants 8475 8471 's|# 198.51.100.0/24|127.0.0.1|' &&
		node_restart "'http://127.0.0.1:8475/primary'" &&
		from_snapshot 8 --pkey 0x8002 && says 'source sa' node_resolves 8 --pkey 0xffff &&
		has_requests tenants '/7fff/head HTTP/1.1" 403'
}
check "a tenant's node gets its own partition, and no other" is_a_tenant
check "it knows its neighbours' names" says "^$(host_gid 8) " ferry resolve --dev softib1 node8
check "but no others" refuses 'does not know' ferry resolve --dev softib1 node7

is_shut_out() {
	node_restart "'http://127.0.0.1:8475/primary'" 'fabric = "other"' &&
		says 'the mirrors forbid all' ferry doctor
}
check "nor its partition on another fabric, and a node that gets nothing says so" is_shut_out

certify() {
	openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj "/CN=$1" \
		-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
		-keyout "$fabric/$1.key" -out "$fabric/$1.crt" 2>/dev/null &&
		cat "$fabric/$1".{crt,key} >"$fabric/$1.pem"
}
must certify server
must certify client
must cache_start secure 8476 8471 "s|listen 8470|& ssl; ssl_certificate $fabric/server.pem; \
	ssl_certificate_key $fabric/server.pem; ssl_client_certificate $fabric/client.crt; \
	ssl_verify_client on|"
over_https() { ferryd_stop && rm -rf "$fabric/cache" && node_restart "'https://127.0.0.1:8476/primary'" "$@"; }
must over_https "client-certificate = '$fabric/client.pem'"
check "a server whose certificate is unknown is refused" ferryd_logged 'invalid peer certificate'
must over_https "client-certificate = '$fabric/client.pem'" "ca-file = '$fabric/server.crt'"
check "HTTPS works, with a certificate at each end" from_snapshot 8

# strace holds the collector in the rename that would publish a head, after the delta is written.
is_in_mid_write() { [ -n "$(find "$fabric/primary" -name '.ferryd-*')" ]; }
killed_in_mid_write() {
	strace -fqq -o /dev/null -e inject=rename,renameat,renameat2:delay_enter=600s \
		-p "${collector_pid[primary]}" &
	defer stop_process $!
	await is_in_mid_write && softib_change "link $(host_port 16) 1" &&
		kill -KILL "${collector_pid[primary]}"
}
must node_restart "$tier2"
must collector_start standby 2 'routing = "ftree"' "standby-for = ['$fabric/primary']" \
	"takeover-s = $((6 * FERRY_SLOWDOWN))" "$(policy_table)"
must await collector_logged standby ready
check "a standby asks the SA nothing" prints 0 collector_counter standby collector_sa_requests
must scoped killed_in_mid_write
check "the collector is killed in mid-write, and its last version stays whole" from_snapshot 8
check "the standby takes over, and the node gets a host that has joined since" await from_snapshot 16
check "all paths are the SA's" oracle
must start_primary
check "the standby gives way when the collector is back" await collector_logged standby 'standing by'
