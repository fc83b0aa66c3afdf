#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that `make KDIR=...` says what an unsuitable kernel tree lacks, and that plain `make`
# builds for a guest on a host whose kernel is unsuitable. install.sh builds against a suitable
# tree.
# Set-up: a fake kernel tree on the host, which gains one requirement after another.
#
# kernels: stock

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

good=$("$top/scripts/kdir" stock)
tree=$TMP/linux
# make runs in a copy, so that it leaves the checkout's own build/ alone.
mkdir "$TMP/copy"
cp -r "$top"/{Makefile,scripts} "$TMP/copy/"

# refused REGEX [VARIABLE=VALUE]: make refuses the fake tree, for a reason that matches.
refused() {
	run env -C "$TMP" "$top/scripts/in-root" make -s -C copy KDIR="$tree" "${@:2}"
	ended_with 2 "Cannot build against $tree: .*$1"
}

# plans_for RELEASE REGEX: on a kernel of that release without Rust or headers, the output of
# `make -n` matches.
plans_for() {
	printf '#!/bin/sh\necho %s\n' "$1" >"$TMP/uname" && chmod +x "$TMP/uname" &&
		matches "$(PATH=$TMP:$PATH MAKEFLAGS='' KERNEL='' KDIR='' make -nC "$TMP/copy")" "$2"
}

check "on an old series, make builds for a guest" plans_for 6.1.0-none 'build --kernel stock all'
check "and on 7.3 without Rust" plans_for 7.3.0-none 'build --kernel stock all'
check "no tree" refused 'not a kernel tree'
mkdir -p "$tree"/{include/config,rust}
touch "$tree/Makefile"
check "a tree that is not prepared" refused modules_prepare
cp "$good/include/config/kernel.release" "$tree/include/config/"
grep -v '^CONFIG_RUST=' "$good/include/config/auto.conf" >"$tree/include/config/auto.conf"
check "no Rust" refused 'lacks CONFIG_RUST\.'
grep -v '^CONFIG_CRYPTO_LIB_CURVE25519=' "$good/include/config/auto.conf" >"$tree/include/config/auto.conf"
check "no Curve25519" refused 'lacks CONFIG_CRYPTO_LIB_CURVE25519.*WIREGUARD'
cp "$good/include/config/auto.conf" "$tree/include/config/"
check "no symbol versions" refused 'Module.symvers'
touch "$tree/Module.symvers"
sed -i 's/^CONFIG_RUSTC_VERSION=.*/CONFIG_RUSTC_VERSION=107500/' "$tree/include/config/auto.conf"
check "too old a Rust" refused 'Ferry needs 1.85'
cp "$good/include/config/auto.conf" "$tree/include/config/"
check "another compiler" refused 'built with rustc .*RUSTC=' RUSTC=false
cp "$good/.config" "$tree/"
check "no Rust metadata and no source" refused 'libkernel.rmeta.*LINUX_SOURCE='
mkdir "$TMP/source"
echo 'kernelversion:; @echo 6.1.0' >"$TMP/source/Makefile"
tar -C "$TMP" -cJf "$TMP/source.tar.xz" source
check "another kernel's source" refused 'the source is 6.1.0' LINUX_SOURCE="$TMP/source.tar.xz"
echo CONFIG_UNKNOWN=y >>"$tree/.config"
check "a configuration that cannot be kept" refused 'would change .*CONFIG_UNKNOWN=y' \
	LINUX_SOURCE="$good/source"

check "a tree that has the metadata is used as it is" \
	"$top/scripts/kbuild/prepare" "$good" "$TMP/link"
check "through a link" prints "$good" readlink "$TMP/link"
