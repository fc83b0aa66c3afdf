#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the default series is the newest that Debian has, that a port which does not exist is
# refused, and that the probes of rust/compat go by what a kernel has and name what it lacks.
# `make test-ports` runs the ports themselves.
# Set-up: made-up lists of Debian's kernels, and a kernel tree whose `kernel` crate is empty.
#
# kernels: stock

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

good=$(realpath "$("$top/scripts/kdir" stock)")

# default_is SERIES LINE...: if Debian's list of kernels has those lines.
# shellcheck disable=SC2016 # The variables are the inner shell's.
default_is() {
	printf '%s\n' "${@:2}" >"$TMP/list"
	run bash -c '. "$0"; call_in_root() { [ "$2" != list_kernels_in_root ] || cat "$list"; }
		list=$1/list SUPPORTED_SERIES=7.3,7.2,7.0; choose_series "$1"; cat "$1/series"' \
		"$top/scripts/lib/host.sh" "$TMP"
	matches "$out$err" "$1"
}

# refuses_port REGEX VARIABLE=VALUE...
refuses_port() {
	run env ARCH= KERNEL_PAGES= "${@:2}" "$top/scripts/kdir"
	ended_with 1 "$1"
}

# make_compat FILE KDIR [MAKE-ARGUMENT...]: makes one of the files of rust/compat, as a ULP would.
make_compat() {
	mkdir -p "$TMP/ulp" && rm -rf "$TMP/output" &&
		echo "include $top/rust/compat/kernel.mk" >"$TMP/ulp/Kbuild" &&
		echo "always-y := ferry_compat/$1" >>"$TMP/ulp/Kbuild" &&
		run env -C "$TMP" "$top/scripts/in-root" "$top/scripts/kbuild/make" "$2" "$TMP/ulp" \
			"$TMP/output" -s -j2 "${@:3}" ./
}

probe() { make_compat lacks "$@"; }

# Makes a tree that differs from the good one only in its `kernel` crate.
make_empty_kernel() {
	mkdir "$TMP/linux" && cp -as "$good"/{.config,*} "$TMP/linux/" &&
		{ [ ! -e "$good/.kernelvariables" ] || cp "$good/.kernelvariables" "$TMP/linux/"; } &&
		sed "s|$good|$TMP/linux|" "$good/Makefile" >"$TMP/Makefile" &&
		mv "$TMP/Makefile" "$TMP/linux/" &&
		rm "$TMP/linux/rust/libkernel.rmeta" &&
		cp "$good/rust/libffi.rmeta" "$TMP/linux/rust/libkernel.rmeta"
}

check "the newest series is the default" default_is '^7.3$' '7.3 7.3.8 r' '7.2 7.2.1 r' '7.3 7.3.8'
check "but not one that Ferry does not support" default_is '^7.3$' '7.4 7.4.1 r' '7.3 7.3.8 r'
check "packages go before source" default_is '^7.2$' '7.2 7.2.1 r' '7.3 7.3.8' '7.2 7.2.1'
check "source serves once the packages are gone" default_is '^7.3$' '7.5 7.5.1 r' '7.3 7.3.8'
check "with neither, the message lists what there is" \
	default_is 'no Linux 7.3 or 7.2 or 7.0. They have 7.6 7.5\.' '7.5 7.5.1 r' '7.6 7.6.1'

check "an unknown architecture" refuses_port 'choose x86_64 or arm64' ARCH=riscv
check "large pages on x86-64" refuses_port 'with ARCH=arm64' KERNEL_PAGES=16k
check "a series that is none" refuses_port 'choose one of 7' KERNEL_SERIES=latest

must make_compat libferry_compat.rmeta "$good" KRUSTFLAGS=-Csave-temps
check "a supported kernel has all that Ferry needs" ended_with 0 '^$'
check "rustc's temporary files cannot collide with those of another directory's build" \
	matches "$(find "$TMP/output" -name '*.rcgu.o' -printf '%h\n' | sort -u)" \
	"^$TMP/output/ferry_compat\$"
must probe "$good" KRUSTFLAGS=--no-such-flag
check "a compiler that fails is not taken for a kernel that lacks something" \
	ended_with 2 'cannot build even an empty file.*no-such-flag'
must make_empty_kernel
must probe "$TMP/linux"
check "another is told what it lacks" \
	ended_with 2 'which lacks:.* - atomic booleans in Rust.* - module parameters in Rust'
check "and not what it has" not matches "$err" DMA_ATTR
