#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a setting has the same values and limits as a module parameter, through `ferry set`
# and in ferryd.toml; that wrong or contradictory values are refused with a reason; and that the
# installed modprobe rule applies ferryd.toml before any ULP starts.
# Set-up: one softib adapter, without OpenSM.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

parameters=/sys/module/rdma_ferry/parameters

# shows NAME=VALUE...: the module's parameters have those values in sysfs.
shows() {
	local pair value

	for pair; do
		read -r value <"$parameters/${pair%=*}" && equal "${pair%=*}=$value" "$pair" || return
	done
}

# load_fails REGEX PARAMETER...: the module does not load with those parameters, and the kernel's
# log matches.
load_fails() {
	not modprobe rdma_ferry "${@:2}" && not module_loaded rdma_ferry &&
		matches "$(dmesg | tail -n 20)" "$1"
}

listens_on() { says "state LISTEN .*src-addr 0.0.0.0:$1 " rdma resource show cm_id; }

# A listener is listed only with a device, which need not be active.
must softib_load 1
defer remove_module rdma_ferry

check "a parameter that is wrong fails the load, with the values that would do" load_fails \
	"port is from 1 to 65535, not '65536'.*poll_mode is adaptive, interrupt, busy or .*not 'fast'" \
	port=65536 poll_mode=fast
contradiction='lane_timeout_ms cannot be above peer_silence_ms'
check "so do parameters that contradict each other" \
	load_fails "$contradiction.*3000 is above 2000" peer_silence_ms=2000 lane_timeout_ms=3000

must modprobe rdma_ferry lane_timeout_ms=5000 peer_silence_ms=6000 \
	port=7400 port=0x1d4c echo=on poll-mode=busy require_key=Y
check "parameters take the words of ferry set, and the last of two counts" \
	shows port=7500 echo=on poll_mode=2 require_key=on responder=on
check "echo listens on that port with no further step" listens_on 7500
check "a pair is judged as a whole" shows lane_timeout_ms=5000 peer_silence_ms=6000
check "ferry set refuses a contradiction" refuses "$contradiction" ferry set lane_timeout_ms 6001
check "from either side" refuses "$contradiction" ferry set peer_silence_ms default
check "and changes nothing" shows lane_timeout_ms=5000 peer_silence_ms=6000
must ferry set port 7501
check "a listener follows the setting port" listens_on 7501
must ferry set echo off
must ferry set poll_mode interrupt
must ferry set path_ttl_ms 1234
# shellcheck disable=SC2046 # Each setting is a word.
check "sysfs has every setting, with the value in force" \
	shows $(ferry get | tr ' ' =) echo=off poll_mode=1 path_ttl_ms=1234
must add_netns other
must in_netns other ferry set echo on
check "version 1 cannot be the highest" refuses 'no longer speaks' ferry set protocol_version_max 1
check "another namespace's echo is not the parameter" shows echo=off
must remove_module rdma_ferry

# This sets up the packaged modprobe rule, with the test's ferryd.toml and no rules for admission.
mkdir -p "$TMP"/{sbin,libexec/ferry}
printf '%s\n' '#!/bin/sh' "exec $(command -v ferryd) --config $ferryd_config \"\$@\"" >"$TMP/sbin/ferryd"
chmod +x "$TMP/sbin/ferryd"
ln -s /bin/true "$TMP/libexec/ferry/load-admission"
rule=$(<"$SELFTESTS/../scripts/package/modprobe.conf")
printf '%s\n' "${rule//@PREFIX@/$TMP}" 'options rdma_ferry responder=0 port=7400 poll_us=9' \
	>"$TMP/modprobe.conf"
ferryd_configure '[settings]' 'protocol_version_min = 1' 'protocol_version_max = 1' 'port = 7600' \
	'poll_mode = "busy"'

defer remove_module ferry_echo_server
check "a ULP loads the module, which tells of a line that is refused" \
	says 'ferryd.toml:4: protocol_version_max is not applied' \
	modprobe --config "$TMP/modprobe.conf" ferry_echo_server
check "the ULP listens on the file's port, with no ferryd running" listens_on 7600
check "the file's other settings hold, and the options that it does not name" \
	shows port=7600 poll_mode=2 protocol_version_min=1 protocol_version_max=2 responder=off poll_us=9

must ferry set poll_mode adaptive
check "ferryd starts with that file" ferryd_start
check "and applies the rest" shows poll_mode=2
check "the doctor tells of the refused line" \
	matches "$(ferry doctor 2>&1)" 'ferryd.toml:4: protocol_version_max is not applied'

# reloads_with LINE...: reloads ferryd with those lines in [settings].
reloads_with() {
	ferryd_configure '[settings]' 'port = 7600' "$@" && ferryd_reload 'ferryd: reloaded'
}

must reloads_with 'lane_timeout_ms = 8000' 'peer_silence_ms = 9000'
check "a reload raises a pair past its old values" shows lane_timeout_ms=8000 peer_silence_ms=9000
must reloads_with 'lane_timeout_ms = 3000' 'peer_silence_ms = 2000' 'poll_us = 77'
check "a contradictory pair has the effect that it had in the last release" \
	shows lane_timeout_ms=2000 peer_silence_ms=2000 poll_us=77
check "and logs why" \
	ferryd_logged "ferryd.toml:4: lane_timeout_ms is lowered to 2000: $contradiction"
must reloads_with 'peer_silence_ms = 1500'
check "it lowers a pair, and one that is taken out" shows lane_timeout_ms=360 peer_silence_ms=1500
