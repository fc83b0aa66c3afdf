#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The tools install with manual pages that name every option, and with completions.
# kernels: stock

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

destination=$(mktemp -d "$top/build/install.XXXXXX")
defer rm -r "$destination"
usr=$destination/usr

check "make install" "$top/scripts/in-root" make -C "$top/rust/user" install \
	DESTDIR="$destination" PREFIX=/usr BINARIES="$top/build/bin"

# documents PROGRAM: each long option that bash completes is in the manual page.
documents() {
	local page options option

	page=$(tr -d '\134' <"$usr/share/man/man8/$1.8") && matches "$page" "\.TH \"${1^^}\" \"8\"" &&
		options=$(grep -oE -- ' --[a-z-]+' "$usr/share/bash-completion/completions/$1") || return
	while read -r option; do
		[[ $option = --@(help|version) || $page = *"$option"* ]] || { echo "$option" && return 1; }
	done <<<"$options"
}

check "ferry(8) has every option" documents ferry
check "ferryd(8) has every option" documents ferryd
# shellcheck disable=SC2016 # The arguments are the inner shell's.
check "systemd rates the unit's exposure at 2.5 of 10 or less" "$top/scripts/in-root" \
	bash -c 'mkdir /run && exec "$@"' bash \
	systemd-analyze security --offline=yes --threshold=25 "$usr/lib/systemd/system/ferryd.service"
check "udev accepts the rule" "$top/scripts/in-root" \
	udevadm verify --resolve-names=never "$usr/lib/udev/rules.d/90-ferryd-umad.rules"
