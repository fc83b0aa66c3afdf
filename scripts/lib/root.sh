# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# The root: a Debian file system in the cache, in which everything is built and from which guests
# boot. This file sets `root` to its path. A function named *_in_root, here or elsewhere, runs
# inside it.

root_packages=$(without_comments "$top"/scripts/config/packages{,.guest} | xargs)
root_architectures=amd64
if [ "$arch" != amd64 ]; then
	root_packages+=" $(without_comments "$top/scripts/config/packages.$arch" | xargs)"
	root_architectures+=,$arch
fi
[ -z "${RUST_RELEASE:-}" ] || root_packages=$(sed -E \
	"s,\<(rustc|rust-src|rust-clippy|rustfmt|cargo|libstd-rust-dev:\w+)\>,&/$DEBIAN_SUITE-backports,g" \
	<<<"$root_packages")
root=$cache/root-$(digest <<<"$DEBIAN_SUITE $root_packages")

# install_host_tools ROOT: those that make and enter that root.
install_host_tools() {
	local missing=()
	command -v bwrap >/dev/null || missing+=(bubblewrap)
	if [ ! -e "$1/.complete" ]; then
		command -v mmdebstrap >/dev/null || missing+=(mmdebstrap)
		[ -e /usr/share/keyrings/debian-archive-keyring.gpg ] ||
			missing+=(debian-archive-keyring)
		# Any password prompt has to come before the output goes to a log.
		as_root true
	fi
	[ ${#missing[@]} = 0 ] && return
	command -v apt-get >/dev/null || die "please install: ${missing[*]}"
	as_root true
	# apt refuses a second run, and does not wait for the first.
	{
		flock 9
		step "Installing ${missing[*]}" "$cache/host-tools.log" as_root sh -ec \
			'apt-get update; apt-get install -y --no-install-recommends "$@"' sh "${missing[@]}"
	} 9>"$cache/host-tools.lock"
}

# Prints nothing on a host that is not Debian, which leaves mmdebstrap's default.
debian_mirror() {
	# shellcheck disable=SC2016
	apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | sed -n 1p
}

# dpkg need not sync each file, since a root that was interrupted is made again. Of Rust's
# source, which would be half of all files, the kernel needs only the library.
build_root() {
	local mirror
	mirror=${DEBIAN_MIRROR:-$(debian_mirror)}
	empty_dir "$root"
	as_root mmdebstrap --mode=root --variant=apt --architectures="$root_architectures" --format=tar \
		--include="${root_packages// /,}" \
		--dpkgopt=force-unsafe-io \
		--dpkgopt='path-exclude=/usr/share/doc/*' \
		--dpkgopt='path-exclude=/usr/share/locale/*' \
		--dpkgopt='path-exclude=/usr/src/rustc-*/*' \
		--dpkgopt='path-include=/usr/src/rustc-*/library/*' \
		--dpkgopt='path-exclude=/usr/lib/llvm-*/lib/libclang[A-Z]*.a' \
		--setup-hook="sed -n 's/ $DEBIAN_SUITE main/ $DEBIAN_SUITE-backports main/p' \
			\"\$1/etc/apt/sources.list\" >\"\$1/etc/apt/sources.list.d/backports.list\"" \
		"$DEBIAN_SUITE" - ${mirror:+"$mirror"} |
		tar -x -C "$root" --no-same-owner --exclude='./dev/*'
}

need_root() {
	[ "$(uname -m)" = x86_64 ] || die "guests need an x86-64 host; here, build with KDIR="
	install_host_tools "$root"
	cached "$root" "Making a Debian $DEBIAN_SUITE root (about 2 minutes)" build_root
}

# in_root [BWRAP-OPTION...] -- COMMAND...: runs the command inside the root, which is read-only. The
# checkout and the cache keep their paths, and can be written.
in_root() {
	local options=() bwrap=(bwrap) drop=() file variable
	while [ "$1" != -- ]; do
		options+=("$1")
		shift
	done
	shift
	if [ -n "${FERRY_IN_ROOT:-}" ]; then
		"$@"
		return
	fi
	# Downloads have to find and trust what the host finds and trusts.
	for file in /etc/resolv.conf /etc/hosts; do
		[ -e "$root$file" ] || touch "$root$file"
		options+=(--ro-bind-try "$file" "$file")
	done
	options+=(--ro-bind-try "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}"
		/etc/ssl/certs/ca-certificates.crt)
	for variable in $(compgen -e | grep -iE '^(TERM|CI|FERRY_.*|PIP_INDEX_URL|.*_proxy)$'); do
		options+=(--setenv "$variable" "${!variable}")
	done
	# Ubuntu keeps user namespaces from ordinary users.
	if ! bwrap --ro-bind / / true 2>/dev/null; then
		bwrap=(as_root bwrap)
		drop=(setpriv --reuid "$(id -u)" --regid "$(id -g)" --groups "$(id -G | tr ' ' ,)")
	fi
	"${bwrap[@]}" --die-with-parent --unshare-pid --clearenv \
		--ro-bind "$root/usr" /usr --ro-bind "$root/etc" /etc --ro-bind "$root/var" /var \
		--symlink usr/bin /bin --symlink usr/sbin /sbin \
		--symlink usr/lib /lib --symlink usr/lib64 /lib64 \
		--dev /dev --proc /proc --ro-bind /sys /sys --perms 1777 --tmpfs /tmp \
		--bind "$cache" "$cache" --bind "$top" "$top" --chdir "$top" \
		--setenv PATH /usr/sbin:/usr/bin --setenv HOME /tmp --setenv LANG C.UTF-8 \
		--setenv CARGO_HOME "$cache/cargo" --setenv FERRY_IN_ROOT 1 \
		"${options[@]}" "${drop[@]}" "$@"
}

# call_in_root DIR FUNCTION ARGUMENT...: runs a shell function inside the root, in that directory.
# The function can use no other function or variable of this shell.
call_in_root() {
	local dir=$1
	shift
	in_root -- env -C "$dir" bash -euo pipefail -c "$(declare -f "$1"); \"\$@\"" bash "$@"
}

# is_system_dir DIR: sharing this directory of the host at its own path would hide one of the
# root's.
is_system_dir() {
	[[ $1/ = @(//|/@(usr|etc|var|bin|sbin|lib|lib64|dev|proc|sys|run)/*) ]]
}
