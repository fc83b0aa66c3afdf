#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures what a node downloads for 40,000 hosts, and how many polls one nginx serves.
# Set-up: no guest, since emulation would say nothing of a real cache. The records are generated.
# One nginx worker caches for an origin on the loopback of a private namespace, and wrk polls it
# with conditional requests on 1,000 connections.
#
# figures: snapshot_kib_per_node_40k snapshot_delta_bytes_40k nginx_polls_per_s
# kernels: none
# timeout: 1200

top=$(realpath "$(dirname "$0")/../..")
if [ -z "${FERRY_IN_ROOT:-}" ]; then
	"$top/scripts/in-root" cargo build --quiet --release --locked --example generated_fabric \
		--manifest-path rust/user/Cargo.toml --target-dir build/cargo || exit
	exec "$top/scripts/in-root" unshare --user --map-root-user --net "$top/selftests/bench/snapshots.sh"
fi

. "$top/selftests/lib/ktap.sh"
. "$SELFTESTS/lib/fabric.sh"

generates() {
	local key value

	"$top/build/cargo/release/examples/generated_fabric" "$fabric/primary" >"$TMP/figures" || return
	while read -r key value; do figure "$key" "$value"; done <"$TMP/figures"
}

polls() {
	local head=$fabric/primary/default/7fff/head tag

	printf -v tag '"%x-%x"' "$(stat -c %Y "$head")" "$(stat -c %s "$head")"
	wrk -t 1 -c 1000 -d 10s -H "If-None-Match: $tag" http://127.0.0.1:8471/primary/default/7fff/head >"$TMP/wrk" &&
		not grep -E 'errors|Non-2xx' "$TMP/wrk"
}

must mkdir "$fabric"
must generates
must ulimit -n 4096
must ip link set lo up
must nginx_start origin origin 8470 "s|/var/lib/ferryd/snapshots|$fabric/primary|"
must cache_start cache 8471 8470 's/access_log off/access_log  off/'
check "nginx serves every poll" polls
figure nginx_polls_per_s "$(awk '/^Requests.sec/ { printf "%d", $2 }' "$TMP/wrk")"
