# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# The files that Ferry installs, in the three groups that become packages.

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
	kdir=$1 module=$2/rdma_ferry.ko binaries=$(realpath -m "$3")
	[[ -f $module && -x $binaries/ferry && -x $binaries/ferryd ]] || die "run make first"
	[ -f "$kdir/include/config/kernel.release" ] || die "$kdir is not a kernel's build directory"
	read -r release <"$kdir/include/config/kernel.release"
	grep -qaF "vermagic=$release " "$module" || die "$module is not for Linux $release; run make"
	stage=$(mktemp -d)
	trap 'rm -rf "$stage"' EXIT
}

# stage_module ROOT MODULES-DIR
stage_module() {
	local file=$1$2/$release/updates/rdma_ferry.ko hash

	install -D -m 644 "$module" "$file"
	"${CROSS_COMPILE:-}strip" --strip-debug "$file"
	[ -n "${SIGN_KEY:-}" ] || return 0
	hash=$(sed -n 's/^CONFIG_MODULE_SIG_HASH=//p' "$kdir/include/config/auto.conf" | tr -d '"')
	"$kdir/scripts/sign-file" "${hash:-sha256}" "$SIGN_KEY" "${SIGN_CERT:-$SIGN_KEY}" "$file"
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
	install -Dpm 644 -t "$to/examples" "$top"/Documentation/examples/*.[ch]
	install -pm 644 "${module%/*}/Module.symvers" "$to/"
}
