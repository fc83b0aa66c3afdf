#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the kernel and ferryd stay consistent when either is disturbed. A reload applies all
# of a good configuration and none of a bad one. ferryd outlives devices and the module. While
# ferryd is stopped, killed or overrun, the kernel falls back to the SA.
# Set-up: four softib adapters under OpenSM, and ferryd with two hosts files.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

must softib_up 4
gid1=$(softib_gid 1) gid2=$(softib_gid 2) gid3=$(softib_gid 3)
printf '%s\n' "kept $gid1" "moved $gid1" "removed $gid1" \
	"192.0.2.9 $gid1" >"$TMP/hosts"
echo "late $gid1" >"$TMP/late"
providers=('[[provider]]' 'type = "hosts"' 'file = "hosts"'
	'[[provider]]' 'type = "hosts"' 'file = "late"' 'device = "softib3"')
ferryd_configure '[settings]' 'path_ttl_ms = 600000' 'sa-max-in-flight = 8' "${providers[@]}"

ferryd_spawn --config "$ferryd_config"
check "ferryd waits for the module" await ferryd_logged 'waiting for the rdma_ferry module'
must load_module rdma_ferry
check "and attaches when it comes" await ferryd_logged 'ferryd: ready'
check "it applies the settings" prints 8 ferry get sa_max_in_flight

for name in kept moved removed 192.0.2.9; do must resolves_to 1 "$name"; done
printf '%s\n' "kept $gid1" "moved $gid2" "192.0.2.9 $gid2" >"$TMP/hosts"
ferryd_configure '[settings]' 'path_ttl_ms = 500000' "${providers[@]}"
check "SIGHUP reloads" ferryd_reload
check "a changed name leaves the cache" resolves_to 2 moved
check "and a changed address" resolves_to 2 192.0.2.9
check "and a removed name" refuses 'does not know' ferry resolve removed
check "the SA's paths stay" asks_sa 0 resolves_to 1 kept
check "a changed setting is applied, and a removed one undone" \
	says 'path_ttl_ms 500000.*sa_max_in_flight 32' ferry get

cp "$TMP/hosts" "$TMP/good"
printf '%s\n' "moved $gid3" 'broken fe80:::1' >"$TMP/hosts"
check "a bad file is reported with its line" ferryd_reload "$TMP/hosts:2: .*not a GID.*stays in force"
must ferry path flush
check "and the old data stays in force" resolves_to 2 moved
check "the doctor says so" says 'last reload failed: .*hosts:2' ferry doctor
cp "$TMP/good" "$TMP/hosts"
ferryd_configure '[settings]' 'path_ttl_ms = 400000' 'sa_max_in_flight = 999' "${providers[@]}"
check "so is a bad setting" ferryd_reload 'ferryd.toml:4: .*stays in force'
check "and none is applied" prints 500000 ferry get path_ttl_ms
ferryd_configure '[settings]' 'path_ttl_ms = 500000' "${providers[@]}"

softib_present 3 0
check "a provider ends with its device" await refuses 'does not know' ferry resolve late
softib_present 3 1
check "and is back with it" await says ' dev softib3/1 ' ferry resolve late

: >"$ferryd_log"
must remove_module rdma_ferry
must modprobe rdma_ferry
check "ferryd outlives the module" await ferryd_logged 'ferryd: ready'
check "and gives the next one its settings" prints 500000 ferry get path_ttl_ms
check "and names" resolves_to 1 kept

# An external provider that is not there makes the kernel ask ferryd about paths too.
ferryd_configure '[settings]' 'resolver_timeout_ms = 50' "${providers[@]}" \
	'[[provider]]' 'type = "external"' 'socket = "absent"' 'topics = ["paths"]'
must ferryd_reload
must ferry path flush
kill -STOP "$ferryd_pid"
check "while ferryd is stopped the SA is asked" says 'source sa' ferry resolve "$gid1"
check "after a deadline" counter_is resolver_timeouts -ge 1
kill -CONT "$ferryd_pid"
check "its late answer does no harm" await counter_is late_answers -ge 1 --daemon

must resolves_to 2 moved
must ferry set resolver_timeout_ms 60000
kill -STOP "$ferryd_pid"
questions=$(counter resolver_questions)
ferry resolve --timeout 50000 "$gid3" >"$TMP/waiter" 2>&1 &
waiter=$!
must await counter_is resolver_questions -gt "$questions"
ferryd_kill
check "a request that waits when ferryd is killed goes on" wait "$waiter"
check "to the SA" matches "$(<"$TMP/waiter")" 'source sa'
check "cached names outlive ferryd" resolves_to 2 moved
echo "kept $gid3" >"$TMP/hosts"
check "a new ferryd takes over the sockets" ferryd_start
check "and drops what the dead one said" refuses 'does not know' ferry resolve moved

must resolves_to 3 kept
must python3 -BS "$scripts/shrink_queue.py" "$ferryd_pid"
must ferry set resolver_timeout_ms 20
must ferry set resolver_name_timeout_ms 20
kill -STOP "$ferryd_pid"
for name in {1..8}; do ferry resolve --timeout 200 "lost$name" 2>/dev/null; done
check "with ferryd's queue full the SA is asked" \
	says 'source sa' ferry resolve --dev softib2 "$gid1"
kill -CONT "$ferryd_pid"
check "ferryd finds that questions were lost" await counter_is overruns -ge 1 --daemon
check "and the two start afresh" refuses 'not in the cache' ferry resolve --cached kept

ferryd_stop
check "SIGTERM removes the sockets" \
	not test -e /run/ibacm-unix.sock -o -e /run/ibacm.sock -o -e /run/ferryd.sock
