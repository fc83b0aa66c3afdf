#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that rustc refuses each mistake in misuse.rs, with the expected error and no other, and
# accepts the same calls where they are right.
# Set-up: the host compiles against the stock kernel.
#
# kernels: none

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/../../../scripts/tests/lib.sh"

here=$SELFTESTS/rust/misuse logs=$top/build/misuse
mapfile -t cases < <(sed -nE 's|.*#\[cfg\(misuse = "(\w+)"\)\] // (E[0-9]+)$|\1 \2|p' \
	"$here/misuse.rs")

compile() {
	local kdir

	kdir=$("$top/scripts/kdir" stock) && rm -f "$logs"/*.log &&
		"$top/scripts/in-root" "$top/scripts/kbuild/make" "$kdir" "$here" "$logs" \
			-s -j"$(nproc)" MISUSES="none ${cases[*]% *}" ./
}

# fails_with NAME CODE
fails_with() {
	matches "$(<"$logs/$1.log")" "error\[$2\].*aborting due to 1 previous error.*status 1$"
}

must equal ${#cases[@]} "$(grep -c 'cfg(misuse' "$here/misuse.rs")"
must ktap_run compile
check "the twins of the mistakes compile" prints "" cat "$logs/none.log"
for case in "${cases[@]}"; do
	name=${case% *} code=${case#* }
	check "$code: ${name//_/ }" fails_with "$name" "$code"
done
