# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
# A port is a series of Linux on an architecture, with a compiler. KERNEL_SERIES, ARCH, KERNEL_PAGES
# and RUST_RELEASE select it. This file checks them, and sets:
#
#   arch      Debian's name for the guest's architecture
#   flavour   Debian's name for the kernel
#   triplet   the prefix of the compiler, and of the directory of libraries
#   port_dir  where the port's kernels have their build directories
#   tools_dir where its programs are, in bin/, and Cargo's files, in cargo/

case ${ARCH:-x86_64} in
x86_64 | x86 | amd64) arch=amd64 triplet=x86_64-linux-gnu ;;
arm64 | aarch64) arch=arm64 triplet=aarch64-linux-gnu ;;
*) die "no guest has ARCH=$ARCH; choose x86_64 or arm64" ;;
esac

case $arch-${KERNEL_PAGES:-4k} in
*-4[kK]) flavour=$arch ;;
arm64-16[kK]) flavour=arm64-16k ;;
*) die "no kernel has KERNEL_PAGES=$KERNEL_PAGES; choose 4k, or with ARCH=arm64 also 16k" ;;
esac

# Any series may be named, since that is how the next port begins.
[[ ${KERNEL_SERIES:-} = ?(+([0-9]).+([0-9])) ]] ||
	die "KERNEL_SERIES=$KERNEL_SERIES is no series; choose one of ${SUPPORTED_SERIES//,/, }"

[[ ${RUST_RELEASE:-} = ?(newest) ]] || die "RUST_RELEASE can only be 'newest'"

port_dir=$top/build tools_dir=$top/build
[[ -z ${KERNEL_SERIES:-}${RUST_RELEASE:-} && $arch = amd64 ]] ||
	port_dir=$top/build/ports/${KERNEL_SERIES:+$KERNEL_SERIES-}$flavour${RUST_RELEASE:+-newest-rust}
[[ -z ${RUST_RELEASE:-} && $arch = amd64 ]] ||
	tools_dir=$top/build/ports/tools-$arch${RUST_RELEASE:+-newest-rust}
