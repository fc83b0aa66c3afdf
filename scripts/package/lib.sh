# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# The files that Ferry installs, in the groups that become packages.

set -euo pipefail
umask 022
top=$(cd "${BASH_SOURCE[0]%/*}/../.." && pwd -P)
prefix=${PREFIX:-/usr/local}
# What `make install` has installed, for any kernel.
manifest=${DESTDIR:-}$prefix/share/ferry/installed-files

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

# use_build KDIR MODULE-DIR BINARY-DIR
use_build() {
	local file

	kdir=$1 modules=("$2"/rdma_ferry{,_sock}.ko) symbols=$2/Module.symvers
	binaries=$(realpath -m "$3")
	for file in "${modules[@]}" "$binaries"/{ferry,ferryd,libferry-preload.so}; do
		[ -f "$file" ] || die "there is no $file; run make first"
	done
	[ -f "$kdir/include/config/kernel.release" ] || die "$kdir is not a kernel's build directory"
	read -r release <"$kdir/include/config/kernel.release"
	for file in "${modules[@]}"; do
		grep -qaF "vermagic=$release " "$file" ||
			die "$file is not for Linux $release; run make"
	done
	stage=$(mktemp -d)
	trap 'rm -rf "$stage"' EXIT
}

# stage_modules ROOT MODULES-DIR
stage_modules() {
	local to=$1$2/$release/updates file hash

	install -D -m 644 -t "$to" "${modules[@]}"
	"${CROSS_COMPILE:-}strip" --strip-debug "$to"/*.ko
	[ -n "${SIGN_KEY:-}" ] || return 0
	hash=$(sed -n 's/^CONFIG_MODULE_SIG_HASH=//p' "$kdir/include/config/auto.conf" | tr -d '"')
	for file in "$to"/*.ko; do
		"$kdir/scripts/sign-file" "${hash:-sha256}" \
			"$SIGN_KEY" "${SIGN_CERT:-$SIGN_KEY}" "$file"
	done
}

# stage_tools ROOT
stage_tools() {
	make -sC "$top/rust/user" install DESTDIR="$1" PREFIX="$prefix" BINARIES="$binaries"
	install -D -m 644 "$top/scripts/package/modprobe.conf" "$1$prefix/lib/modprobe.d/ferry.conf"
	install -D "$top/scripts/package/load-admission" "$1$prefix/libexec/ferry/load-admission"
	sed -i "s|@PREFIX@|$prefix|g" "$1$prefix"/{lib/modprobe.d/ferry.conf,libexec/ferry/load-admission}
}

# stage_headers ROOT: beside the kernel's own, since Module.symvers is for one kernel.
stage_headers() {
	local to=$1/usr/src/ferry-$release

	install -Dpm 644 -t "$to/include/rdma" "$top"/include/rdma/*.h
	install -Dpm 644 -t "$to/include/uapi/rdma" "$top"/include/uapi/rdma/*.h
	install -Dpm 644 -t "$to/examples" "$top"/Documentation/examples/*.{c,h,py,rs}
	install -pm 644 "$symbols" "$to/"
	# A ULP compiles the Rust API into itself.
	copy_sources "$to" rust/api rust/compat
}

# copy_sources TO PATH...: with the modes that an installed file has, whatever the checkout's are.
copy_sources() {
	mkdir -p "$1"
	tar -C "$top" -c --mode=u+rw,go=u-w "${@:2}" | tar -C "$1" -x --no-same-owner
}

# stage_dkms ROOT VERSION: the modules' source. It includes zerocopy, so that the upgrade of a kernel
# needs no network.
stage_dkms() {
	local to=$1/usr/src/ferry-$2

	copy_sources "$to" --exclude=rust/user Kbuild include rust \
		scripts/{config/settings,kbuild,package/dkms-build}
	sed "s/@VERSION@/$2/" "$top/scripts/package/dkms.conf" >"$to/dkms.conf"
	"${CARGO:-cargo}" vendor --quiet --locked --respect-source-config \
		--manifest-path "$top/rust/compat/zerocopy/Cargo.toml" "$to/rust/compat/zerocopy/vendor" >/dev/null
}
