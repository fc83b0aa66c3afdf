#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that an entry in the scripts' cache is used only once it is complete, so that an
# interrupted or failed step runs again, and that two concurrent runs make an entry only once.
# Set-up: a temporary cache on the host.
#
# kernels: none

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

# shellcheck disable=SC2016
filler=(env "FERRY_CACHE=$TMP" bash -c '. "$1"; cached "$cache/$2" Filling sh -c "$3"' test
	"$top/scripts/lib/host.sh")

setsid "${filler[@]}" entry "echo \$\$ >$TMP/started; exec sleep 1000" 2>/dev/null &
must await test -s "$TMP/started"
{ kill -KILL -- -$! && wait $!; } 2>/dev/null
run "${filler[@]}" entry "echo again >>$TMP/runs"
check "an interrupted entry is made again" prints again cat "$TMP/runs"
run "${filler[@]}" entry "echo again >>$TMP/runs"
check "a complete entry is not" prints again cat "$TMP/runs"

run "${filler[@]}" failing "echo the cause; exit 1"
check "a failed step shows its log" ended_with 1 'the cause.*failed: Filling'
run "${filler[@]}" failing "echo another cause; exit 1"
check "and is not taken for done" ended_with 1 'another cause'

mkfifo "$TMP/go"
"${filler[@]}" shared "echo first >>$TMP/makers; cat $TMP/go" 2>/dev/null &
must await test -s "$TMP/makers"
"${filler[@]}" shared "echo second >>$TMP/makers" 2>"$TMP/second" &
check "a second run waits for the first" await grep -q Waiting "$TMP/second"
: >"$TMP/go"
wait
check "and uses its work" prints first cat "$TMP/makers"
