# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Helpers for the tests in this directory, which run on the host. This file brings in
# selftests/lib/ktap.sh, and sets `top` to the top of the checkout.

top=$(cd "${BASH_SOURCE[0]%/*}/../.." && pwd -P)
# shellcheck source=selftests/lib/ktap.sh
. "$top/selftests/lib/ktap.sh"

# run COMMAND...: runs the command, and sets `status`, `out` and `err`.
run() {
	"$@" >"$TMP/out" 2>"$TMP/err"
	status=$? out=$(<"$TMP/out") err=$(<"$TMP/err")
}

# ended_with STATUS REGEX: the last `run` had that status, and its output matches.
ended_with() { matches "$out$err" "$2" && equal "$status" "$1"; }

# in_guest TEXT [VM-OPTION...]: as `run`, for scripts/vm with the text as its script.
in_guest() {
	mkdir -p "$TMP/guest"
	echo "$1" >"$TMP/guest/script"
	run "$top/scripts/vm" --no-build --kernel "${FERRY_KERNEL:-stock}" --console "$TMP/console" \
		"${@:2}" "$TMP/guest/script" "an argument" ''
}

# relay: prints the results of the last `run`, which ran a test in a guest, as this test's own.
relay() {
	local line

	while IFS= read -r line; do
		if [[ $line =~ ^(ok|not ok)\ [0-9]+\ (.*) ]]; then
			ktap_result "${BASH_REMATCH[@]:1}"
		elif [[ $line = '# '* ]]; then
			note "${line#'# '}"
		fi
	done <<<"$out"
	[ "$status" = 0 ] || ktap_broken "the guest ended with status $status: $err"
}
