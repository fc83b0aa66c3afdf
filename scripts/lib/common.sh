# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Messages and progress reports for the scripts that run on the host. This file sets `top` to the
# top of the checkout and `cache` to the cache's directory, and reads scripts/config/settings.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
cache=${FERRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ferry}
mkdir -p "$cache"
cache=$(cd "$cache" && pwd -P)
export FERRY_CACHE=$cache

# shellcheck source=scripts/config/settings
. "$top/scripts/config/settings"

say() { printf '%s\n' "$*" >&2; }

die() {
	say "${0##*/}: $*"
	exit 1
}

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# step TITLE LOG COMMAND...: runs a long command with its output in LOG. Shows
# the log's last line now and then, and its end if the command fails.
step() {
	local title=$1 log=$2 began=$SECONDS status
	shift 2
	say "==> $title"
	mkdir -p "${log%/*}"
	# The pipe closes when the command ends, which wakes the reporter at once.
	set +e
	(set -e; "$@" >"$log" 2>&1 </dev/null; :) | report_progress "$log" "$began"
	status=${PIPESTATUS[0]}
	set -e
	[ "$status" = 0 ] && return
	tail -n 60 "$log" >&2
	die "failed: $title (the whole log is $log)"
}

report_progress() {
	while read -r -t 20 || [ $? -gt 128 ]; do
		say "    $((SECONDS - $2)) s: $(tail -n 1 "$1" | cut -c 1-100)"
	done
}
