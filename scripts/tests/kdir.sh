#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# `make KDIR=...` says what an unsuitable tree lacks, and builds against a good one.
# kernels: stock

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

good=$("$top/scripts/kdir" stock)
tree=$TMP/linux

# refused REGEX [VARIABLE=VALUE]
refused() {
	run make -s -C "$top" KDIR="$tree" "${@:2}"
	ended_with 2 "Cannot build against $tree: .*$1"
}

check "no tree" refused 'not a kernel tree'
mkdir -p "$tree"/{include/config,rust}
touch "$tree/Makefile"
check "a tree that is not prepared" refused modules_prepare
echo 6.1.0 >"$tree/include/config/kernel.release"
grep -v '^CONFIG_RUST=' "$good/include/config/auto.conf" >"$tree/include/config/auto.conf"
check "another series" refused 'it is Linux 6.1.0'
cp "$good/include/config/kernel.release" "$tree/include/config/"
check "no Rust" refused 'lacks CONFIG_RUST\.'
cp "$good/include/config/auto.conf" "$tree/include/config/"
check "headers without Rust metadata" refused 'libkernel.rmeta.*modules_prepare'
touch "$tree/rust/libkernel.rmeta"
check "no symbol versions" refused 'Module.symvers'
touch "$tree/Module.symvers"
check "another compiler" refused 'built with rustc .*RUSTC=' RUSTC=false

check "a suitable tree builds" "$top/scripts/in-root" make -C "$top" KDIR="$good"
check "the module is for that kernel" matches \
	"$("$top/scripts/in-root" modinfo -F vermagic "$top/build/module/rdma_ferry.ko")" \
	"^$(sed 's/[+.]/\\&/g' "$good/include/config/kernel.release") "
