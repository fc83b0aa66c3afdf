# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# The cache of downloads and kernel builds. An entry's name holds a digest of
# what went into it, and it counts only once its marker file is there.

digest() { sha256sum | cut -c 1-12; }

without_comments() { sed -E '/^# CONFIG_/!s/#.*//; /^\s*$/d' "$@"; }

# cached DIR TITLE COMMAND...: fills DIR by running the command, unless that is
# done. The command must cope with what an interrupted run left behind.
cached() {
	local dir=$1 title=$2 lock
	shift 2
	[ -e "$dir/.complete" ] && return
	exec {lock}>"$dir.lock"
	if ! flock -n "$lock"; then
		say "==> Waiting for another run: $title"
		flock "$lock"
	fi
	if [ ! -e "$dir/.complete" ]; then
		mkdir -p "$dir"
		step "$title" "$dir.log" "$@"
		touch "$dir/.complete"
	fi
	exec {lock}>&-
}

empty_dir() {
	rm -rf "$1"
	mkdir -p "$1"
}
