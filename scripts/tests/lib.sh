# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# For the tests of the harness, which run on the host.

top=$(cd "${BASH_SOURCE[0]%/*}/../.." && pwd -P)
# shellcheck source=selftests/lib-ktap.sh
. "$top/selftests/lib-ktap.sh"

# run COMMAND...: leaves $status, $out and $err.
run() {
	"$@" >"$TMP/out" 2>"$TMP/err"
	status=$? out=$(<"$TMP/out") err=$(<"$TMP/err")
}

# ended_with STATUS REGEX: the last run's status, and something that it printed.
ended_with() { matches "$out$err" "$2" && equal "$status" "$1"; }

# in_guest TEXT [VM-OPTION...]: runs the text as a script.
in_guest() {
	mkdir -p "$TMP/guest"
	echo "$1" >"$TMP/guest/script"
	run "$top/scripts/vm" --no-build --kernel "${FERRY_KERNEL:-stock}" --console "$TMP/console" \
		"${@:2}" "$TMP/guest/script" "an argument" ''
}
