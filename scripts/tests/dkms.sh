#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that ferry-dkms builds the modules for the running kernel and for one that is installed
# later, that both work, and that a kernel for which it cannot build gets a reason and a remedy.
# Set-up: a guest runs the second newest series, and dkms-in-guest installs Debian's packages of the
# newest there. A second guest then boots the newest, with the modules that the first has built.
# Only the kernels' Rust metadata is made on the host, as an emulator would take hours over it.
#
# kernels: stock
# long: ports
# timeout: 20000

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/config/settings
. "$top/scripts/config/settings"

IFS=, read -r new_series old_series _ <<<"$SUPPORTED_SERIES"
work=$top/build/dkms

# boot SERIES ARGUMENT...
boot() {
	run env KERNEL_SERIES="$1" "$top/scripts/vm" --no-build --parallel --memory 8192 --timeout 10000 \
		--share "$work" --console "$TMP/console" "$top/scripts/tests/dkms-in-guest" "$work" "${@:2}"
	relay
}

rm -rf "$work" && mkdir -p "$work"
must ktap_run "$top/scripts/build" module tools deb
must cp "$top"/build/deb/ferry-{tools_*_amd64,dkms_*}.deb "$work/"
for series in "$old_series" "$new_series"; do
	# The guest learns from this build which of the kernel's modules Ferry needs.
	must ktap_run env KERNEL_SERIES="$series" "$top/scripts/build" module
	packages+=("$(KERNEL_SERIES=$series "$top/scripts/tests/fetch-kernel-packages")")
	must test -d "${packages[-1]}"
done

boot "$old_series" upgrade "${packages[@]}"
boot "$new_series" after_reboot
