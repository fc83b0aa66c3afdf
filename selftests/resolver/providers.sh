#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that each of ferryd's providers gives the right answers, in the configured order: node
# descriptions, DNS, hosts files, an external provider and OpenSM's dump of routes. Ambiguous names
# are errors, a failing provider does not block the others, and an outdated dump is refused.
# Set-up: eight softib adapters with no IPoIB. The DNS server and the external provider are Python
# scripts in the guest.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

# describe_node CA TEXT: sets the node description. Bash's own printf would write each line of the
# text separately.
describe_node() { env printf %s "$2" >"/sys/class/infiniband/softib$1/node_desc"; }

must softib_load 8
must describe_node 1 'Node1.Example mlx5_0'
must describe_node 2 'node2 HCA-1'
must describe_node 3 $'odd mlx5_0\e[2J\nport_guid.0x1\nNodeDescription.forged'
must describe_node 4 'node2 HCA-2'
must describe_node 5 'MT4123 ConnectX6   Mellanox Technologies'
must describe_node 6 'localhost HCA-1'
must describe_node 7 'node1.other mlx5_0'
must sm_start 0
must start_python "$TMP/dns.log" name_server.py 127.0.53.1 \
	far.example=203.0.113.9 node2=203.0.113.2 listed.example=192.0.2.4 node1=203.0.113.1 \
	prompt.example=203.0.113.5 several.example=203.0.113.7,192.0.2.4
must await_subnet 0
must load_module rdma_ferry

printf '%s\n' 'nameserver 127.0.53.1' 'options timeout:30' >"$TMP/resolv.conf"
# shellcheck disable=SC2016 # The variables are the wrapper's.
ferryd_wrapper=(unshare --mount bash -c 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
	"$TMP/resolv.conf")

flush_and_resolve() { ferry path flush && ferry resolve "$1"; }

check "a name needs a resolver" refuses 'ferryd is not running' ferry resolve node1

ferryd_spawn
check "ferryd starts with no file and no argument" await ferryd_logged 'ferryd: ready'
check "a node's description gives its host's name, in any case" resolves_to 1 NODE1.example.
check "a machine may have two adapters, and the fabric's names outrank DNS" resolves_to 2 node2
check "a factory description is no name" refuses 'does not know' ferry resolve mt4123
check "localhost is not another node" not says 'dlid' ferry resolve localhost
ambiguous="several machines claim that name: $(softib_gid 1) .node1.example mlx5_0., $(softib_gid 7) .node1.other mlx5_0"
check "a name that two machines claim is an error that lists them, and does not go on to DNS" \
	refuses "$ambiguous" ferry resolve node1
check "a channel to it fails with that error" refuses 'several machines claim' ferry ping -c 1 node1
check "a name off the fabric gives its address and no path" \
	json_has '.address == "203.0.113.9" and .dgid == null' ferry --json resolve far.example
check "a description with control characters is only text" resolves_to 3 odd
check "and makes no record of its own" refuses 'does not know' ferry resolve forged
check "nobody knows this name" refuses 'does not know that name' ferry resolve nowhere.example
names_without_sa() { sa_reset && resolves_to 1 node1.example && equal "$(sa_count '' requests)" 0; }
check "the descriptions are fetched once" names_without_sa
softib_plug 7 0
must await refuses 'does not know' flush_and_resolve node1.other
check "a name does not pass to one claimant when the other leaves" \
	refuses "$ambiguous, gone.; .*reload ferryd" flush_and_resolve node1
describe_node 7 'node7 mlx5_0'
softib_plug 7 1
check "but when the other has taken a new name" await resolves_to 1 node1

questions=$(counter questions --daemon)
must start_python "$TMP/crowd.log" acm.py crowd 20 slow
must await counter_is questions -ge $((questions + 80)) --daemon
check "users' names that DNS is slow about leave it to root" \
	says 203.0.113.5 ferry resolve prompt.example
# After SIGTERM, ferryd would wait for the users' slow requests.
ferryd_kill

ferryd_configure '[[provider]]' 'type = "nodes"' 'refresh-s = 0' '[[provider]]' 'type = "dns"'
must ferryd_start
must resolves_to 1 node1.example
for ca in 0 1 2 3; do
	must sa_fault $ca replies attribute 0x11
	must sa_fault $ca replies drop 1000
done
check "while a new table is awaited a name stays with its machine, and does not go on to DNS" \
	resolves_to 1 node1
sa_faults_clear

cat >"$TMP/hosts" <<EOF
alpha $(softib_gid 1)
node1 $(softib_gid 3)
192.0.2.4 $(softib_gid 3)
2001:db8::4 $(softib_gid 3)
gone fe80::dead
twice fe80::dead
twice $(softib_gid 2) 0x48 0x80
EOF
echo "second $(softib_gid 2)" >"$TMP/second"
ferryd_configure '[[provider]]' 'type = "dns"' \
	'[[provider]]' 'type = "hosts"' 'file = "hosts"' \
	'[[provider]]' 'type = "hosts"' 'file = "second"' 'device = "softib1"' 'port = 1' \
	'[[provider]]' 'type = "nodes"'
must ferryd_reload
check "a hosts file gives a name" resolves_to 1 alpha
check "an IPv4 address" resolves_to 3 192.0.2.4
check "an IPv6 address" resolves_to 3 2001:DB8:0::4
check "an earlier provider outranks a later one" resolves_to 3 node1
check "an address from DNS goes on to the hosts file" resolves_to 3 listed.example
check "a name whose GID is not on the fabric has no path" refuses 'no path' ferry resolve gone
check "a provider's names are reached from its port" says ' dev softib1/1 ' ferry resolve second
check "and are unknown at another" refuses 'does not know' ferry resolve --dev softib0 second
check "a name is reached at its second GID if the first has no path" resolves_to 2 twice
check "and at its second address from DNS" resolves_to 3 several.example

must rdma dev set softib1 name ibp1s0
check "a provider lets go of a device that is renamed" \
	await refuses 'does not know' ferry resolve second
check "whose node records are fetched under the new name" resolves_to 2 --dev ibp1s0 node2
must rdma dev set ibp1s0 name softib1
check "a provider takes up the device that gets its name" await says ' dev softib1/1 ' ferry resolve second

must start_python "$TMP/provider.log" acm.py provider "$TMP/provider.sock"
provider=$!
echo "silent $(softib_gid 1)" >"$TMP/hosts"
ferryd_configure '[settings]' 'resolver_timeout_ms = 20000' 'resolver_name_timeout_ms = 3000' \
	'[[provider]]' 'type = "external"' 'socket = "provider.sock"' \
	'[[provider]]' 'type = "hosts"' 'file = "hosts"'
must ferryd_reload
must ferry path flush
check "an external provider gives a path" \
	asks_sa 0 says ' sl 9 .*source resolver' ferry resolve "$(softib_gid 3)"
check "a path that it declines comes from the SA" \
	says ' sl 0 .*source sa' ferry resolve "$(softib_gid 1)"
check "so does one for which it gives another destination's" \
	says "^$(softib_gid 2) .* sl 0 .*source sa" ferry resolve "$(softib_gid 2)"
check "which ferryd logs" ferryd_logged 'the kernel refused the answer'
check "it gives a name" resolves_to 2 outside
check "and an address" resolves_to 2 198.51.100.7
check "while it is silent the next provider answers" resolves_to 1 silent
check "its garbage is not taken for 'no such name'" refuses 'in time' ferry resolve garbled
stop_process "$provider"
must ferry path flush
check "with it dead, paths come from the SA" says 'source sa' ferry resolve "$(softib_gid 3)"
check "and the doctor names it" says 'warning.*external provider: .*provider.sock' ferry doctor

ferryd_configure '[[provider]]' 'type = "routes"' 'file = "routes"' '[[provider]]' 'type = "nodes"'
must ferry path flush
check "ferryd runs without a dump that is not there yet" ferryd_reload
check "and the doctor says so" says 'warning.*routes provider waits for .*/routes' ferry doctor
dump_comes() { dump_routes 0 >"$TMP/new" && mv "$TMP/new" "$TMP/routes" && await preloaded 4; }
check "the dump is preloaded when it comes, with no request to the SA" asks_sa 0 dump_comes
check "each port has its block" counter_is path_entries = 16
check "a preloaded path is a hit" asks_sa 0 says 'source cache' ferry resolve "$(softib_gid 1)"
check "it equals the SA's, P_Key and lifetime included" \
	asks_sa 1 says verified ferry resolve --verify "$(softib_gid 1)"
dump_routes 5 >"$TMP/routes"
must ferryd_reload
check "a new dump replaces the old" says ' sl 5 ' ferry resolve "$(softib_gid 2)"
check "but not what the SA has said" says ' sl 0 ' ferry resolve "$(softib_gid 1)"
check "--verify tells of a wrong entry" \
	refuses 'sl is 5, but the SA says 0' ferry resolve --verify "$(softib_gid 2)"

must resolves_to 1 node1
: >"$ferryd_log"
softib_plug 1 0
describe_node 1 'renamed HCA-1'
must await not sa_path 0 1
softib_plug 1 1
check "a dump from before a port's event is not believed" \
	await ferryd_logged 'cannot preload softib1/1: the fabric has changed since'
check "the other ports are not preloaded again" preloaded 0
check "and keep their paths" says ' sl 5 ' ferry resolve --cached --dev softib0 "$(softib_gid 3)"
check "at that port the SA is asked" says 'source sa' ferry resolve --dev softib1 "$(softib_gid 3)"
check "a node that joins is found by its name" await resolves_to 1 renamed
softib_present 2 0
must await not sa_path 0 2
: >"$ferryd_log"
softib_present 2 1
check "it is believed for a port that first comes up, as at boot" \
	await ferryd_logged 'preloaded [1-4] of 4 paths from softib2/1'
