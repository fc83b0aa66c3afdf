#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the `ferry` commands for ports, paths, settings, counters and events print correct
# text and JSON, and escape control characters. `ferry doctor` names each fault on the way to a
# path, from a missing module to a stopped SM.
# Set-up: three softib adapters, at first without OpenSM. ferryd does not run.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

check "without the module a command says so" refuses 'rdma_ferry.* not loaded' ferry port list
doctor_finds() { jq -e ".ok == false and any(.findings[]; .level == \"error\" and .check == \"$1\")"; }
check "so does the doctor" doctor_finds module < <(ferry --json doctor 2>/dev/null)
must load_module rdma_ferry
check "the doctor finds no device" refuses 'no RDMA device' ferry doctor
must softib_load 3
check "no subnet manager" refuses 'no subnet manager' ferry doctor "$(softib_gid 1)"
must sm_start 0
must await_subnet 0
gid1=$(softib_gid 1) gid2=$(softib_gid 2)
check "no resolver" refuses 'warning +resolver.*names need a resolver' ferry doctor alpha
check "and nothing wrong with a GID" says "ok +destination $gid1 " ferry doctor --path-only "$gid1"
check "but that nothing listens there" refuses 'error +listener +nothing listens' ferry doctor "$gid1"

check "port list" json_has "length == 3 and (.[1] | .device == \"softib1\" and .gid == \"$gid1\" and
	.state == \"active\" and .lid == $(softib_lid 1) and .pkeys == [65535])" ferry -j port list
check "one port, as text" says "^dev softib2/1 transport infiniband state active lid $(softib_lid 2) \
[^"$'\n'"]* addresses $gid2$" rows ferry port list --dev softib2/1
check "ports by state and transport" prints '' ferry port --state down --transport infiniband
check "an unknown device" refuses 'no RDMA device mlx5_9' ferry resolve --dev mlx5_9 "$gid1"

declare -A sa
while IFS='=' read -r field value; do sa[$field]=$value; done < <(sa_path 1 2)
check "resolve gives the SA's record" json_has ".device == \"softib1\" and .dgid == \"$gid2\" and
	.sgid == \"$gid1\" and .source == \"sa\" and [.dlid, .slid, .pkey, .sl, .mtu, .rate, .packet_life] ==
	[${sa[dlid]}, ${sa[slid]}, $((sa[pkey])), $((sa[sl])), $((sa[mtu] & 63)), $((sa[rate] & 63)),
	$((sa[pkt_life] & 63))]" ferry resolve --json --dev softib1 "$gid2"
check "then the cache's" asks_sa 0 says 'source cache$' ferry resolve --sgid "$gid1" "$gid2"
check "--fresh asks the SA" asks_sa 1 says 'source sa$' ferry resolve --fresh "$gid1"
check "--cached asks nobody" asks_sa 0 refuses 'not in the cache' ferry resolve --cached fe80::99
check "a LID" resolves_to 2 --as lid "$(softib_lid 2)"
check "a GID as OpenSM logs it" resolves_to 1 "0xfe80000000000000:$(softib_guid 1)"

must json_has '. == {}' ferry --json path flush >/dev/null
check "path flush empties the cache" prints '[]' ferry --json path list
# The switch has a port too.
check "path warm takes one request" asks_sa 1 prints '{"paths":4}' ferry -j path warm --dev softib0
must ferry path flush "$gid1"
check "path flush drops one destination" \
	json_has "length == 3 and all(.dgid != \"$gid1\")" ferry -j path list
check "path list has filters" says "^to $gid2 dev softib0/1 [^"$'\n'"]* source sa state valid$" \
	rows ferry path --to "$gid2" --pkey 0x7fff --given-by sa --state valid
check "which leave out the rest" prints '' ferry path --given-by resolver

check "set and get" prints '{"sa_timeout_ms":500}' ferry -j set sa_timeout_ms 500
check "a setting's details" says '^sa_timeout_ms 500 .10 to 60000, default 1000' \
	ferry get --details sa_timeout_ms
check "a value beyond the limits" refuses '10 to 60000' ferry set sa_timeout_ms 9
check "an unknown setting" refuses 'no setting' ferry set colour 1
check "stats" json_has '.path_entries == 3 and .path_hits >= 1' ferry -j stats
check "stats for Prometheus" says '# TYPE ferry_path_hits_total counter
ferry_path_hits_total [1-9].*# TYPE ferry_path_entries gauge
ferry_path_entries 3
' ferry stats --prometheus

ferry monitor >"$TMP/events" 2>&1 &
monitor=$!
defer stop_process "$monitor"
ferry --json monitor >"$TMP/events.json" 2>/dev/null &
defer stop_process $!
both_listen() { ferry path flush && test -s "$TMP/events" -a -s "$TMP/events.json"; }
must await both_listen
softib_plug 2 0
check "monitor shows a port's event" await has_line 'port-down dev softib2/1' "$TMP/events"
check "and the SA's notice" await has_line "notice dev softib0/1 trap 65 gid $gid2" "$TMP/events"
check "as JSON too" await jq -es 'any(.event == "port-down" and .device == "softib2")' "$TMP/events.json"
check "the doctor finds a pulled cable" refuses 'softib2/1 has no link' ferry doctor --dev softib2

must sm_pause 0
must ferry set sa_timeout_ms 50
check "and a subnet manager that has stopped" \
	await refuses 'is the subnet manager running' ferry doctor --dev softib1 --timeout 500 fe80::77
sm_resume 0

cp "$(command -v sleep)" "$TMP/ibacm"
"$TMP/ibacm" infinity &
defer stop_process $!
check "and a process called ibacm" await refuses "ibacm .pid $!. competes" ferry doctor

is_plain() { matches "$1" "$2" && not matches "$1" $'[\e\a]'; }
must rdma dev set softib1 name $'a\e[2Jb'
check "control characters in a device's name are printed as text" \
	is_plain "$(ferry port list)" 'a\\u\{1b\}\[2Jb/1'
check "in JSON too" is_plain "$(ferry -j port list)" 'a\\u001b\[2Jb'
check "monitor shows the new name" await has_line 'port-renamed dev a\\u\{1b\}\[2Jb/1' "$TMP/events"
must rdma dev set $'a\e[2Jb' name softib1
check "and in an error" is_plain "$(ferry resolve $'x\e]0;y\a' 2>&1)" 'x\\u\{1b\}'

# completes EXPECTED WORD...: bash completes the last of the words to EXPECTED.
completes() {
	local COMP_WORDS=("${@:2}") COMP_CWORD=$(($# - 2)) COMPREPLY=()

	# shellcheck source=/dev/null
	. <(ferry completions bash)
	_ferry ferry "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
	equal "${COMPREPLY[*]}" "$1"
}
check "bash completes a command" completes warm ferry path wa

must remove_module rdma_ferry
check "monitor ends with the module" not wait "$monitor"
check "and says why" has_line 'ferry: the rdma_ferry module was unloaded' "$TMP/events"
must modprobe rdma_ferry responder=0
check "with the responder off, ibacm is no fault" says 'ok +ibacm .* serves stock ULPs' ferry doctor
must ferry set sa_notices off
check "a port that does without notices says so" await says 'notices unwanted' rows ferry port --dev softib0
check "and is no fault" says 'ok +port +softib0/1 is active'$'\n' ferry doctor
