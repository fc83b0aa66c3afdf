#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a fresh clone builds against Debian's headers, which lack the Rust metadata, and that
# it installs by `make install`, as Debian packages and by `cargo install`. The tutorial then works,
# and uninstalling leaves nothing behind.
# Set-up: the host compiles, and install-in-guest installs in a stock guest. build/install keeps
# what was compiled for as long as the makefiles and the kernel stay the same.
#
# kernels: stock
# long: on
# timeout: 2400

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

in_root() { "$top/scripts/in-root" "$@"; }

kdir=$("$top/scripts/kdir" stock)
linux=$(realpath "$kdir/source")
headers=${linux%/*}/debian/usr/src/linux-headers-$(<"$kdir/include/config/kernel.release")
[ -d "$headers" ] || skip_all "Debian has no headers package of this kernel"
work=$top/build/install
usr=$work/root/usr
sources=$usr/src/ferry-${headers##*/linux-headers-}

# Removes all but the compiled files, and those too if the makefiles or the kernel have changed.
clear_work() {
	local means

	means=$({ echo "$kdir" && cat "$top"/{Makefile,Kbuild,rust/user/Makefile,scripts/kbuild/*,rust/compat/*.mk}; } | sha256sum)
	[[ -e $work/means && $(<"$work/means") = "$means" ]] || rm -rf "$work"
	rm -rf "$work"/{origin,root,cargo,clone/build/deb} && mkdir -p "$work"/{origin,clone} &&
		echo "$means" >"$work/means"
}

# Commits the working tree to a new repository, and clones that. The same files give the same
# commit.
# shellcheck disable=SC2016 # The argument is the inner shell's.
clone() {
	tar -C "$top" -c --exclude=./{build,.git} --exclude=target . | tar -C "$work/origin" -x &&
		in_root env GIT_{AUTHOR,COMMITTER}_DATE='@0 +0000' sh -ec 'cd "$0"; git init -q; git add .
			git -c user.name=test -c user.email=test@localhost commit -qm test
			cd ../clone; git init -q; git fetch -q ../origin; git reset -q --hard FETCH_HEAD' "$work/origin"
}

# with_crates TARGET-DIR: copies the checkout's compiled crates there, so that they are not compiled
# again.
with_crates() { [ -d "$1/release" ] || { mkdir -p "$1" && cp -a "$top/build/cargo/release" "$1/"; }; }

make_clone() { in_root make -C "$work/clone" KDIR="$headers" "$@"; }

installs_with_cargo() {
	# Cargo takes what it has built from one commit of a repository as fresh for the next.
	with_crates "$work" && rm -rf "$work"/release/.fingerprint/ferry* &&
		in_root cargo install --locked --git "file://$work/origin" --root "$work/cargo" \
			--target-dir "$work" ferry ferryd
}

# documents PROGRAM: each long option that bash completes is in the manual page.
documents() {
	local page options option

	page=$(tr -d '\134' <"$usr/share/man/man8/$1.8") && matches "$page" "\.TH \"${1^^}\" \"8\"" &&
		options=$(grep -oE -- ' --[a-z-]+' "$usr/share/bash-completion/completions/$1") || return
	while read -r option; do
		[[ $option = --@(help|version) || $page = *"$option"* ]] || { echo "$option" && return 1; }
	done <<<"$options"
}

builds_socket_examples() {
	local end

	for end in server client; do
		in_root cc -Wall -Wextra -Werror -I"$usr/include" -o /tmp/example \
			"$sources/examples/ferry_socket_$end.c" || return
	done
}

has_sources() {
	diff -r {"$top","$sources"}/rust/api && diff -r {"$top","$sources"}/rust/compat &&
		diff -x Kbuild -x '*.yml' -x __pycache__ \
			"$top/Documentation/examples" "$sources/examples"
}

# Runs the tutorial's block of `bash`, which a guest would take minutes over. The guest runs the
# blocks of `sh`, and loads these modules.
builds_rust_examples() {
	local commands

	commands=$(awk '/^[^ ]/ { inside = $0 == ".. code-block:: bash"; next }
		inside { print substr($0, 5) }' "$top/Documentation/tutorial.rst") || return
	commands=${commands//\/usr\/src\//"$usr/src/"}
	commands=${commands//"\$(uname -r)"/"${sources##*/ferry-}"}
	rm -rf "${work:?}/home" && mkdir "$work/home" && ln -s ../clone "$work/home/ferry" &&
		in_root env HOME="$work/home" bash -exc "$commands" &&
		ls "$work"/home/rust-echo/ferry_rust_echo_{server,client}.ko
}

exec {lock}>"$work.lock" && flock "$lock"
must clear_work
must ktap_run clone
must with_crates "$work/clone/build/cargo"
must ktap_run in_root openssl req -new -x509 -nodes -newkey rsa:2048 -subj /CN=Tester \
	-keyout "$work/key.pem" -outform DER -out "$work/cert.der"
must check "make prepares the Rust metadata, and builds" make_clone LINUX_SOURCE="$linux"
check "make deb" make_clone deb SIGN_KEY="$work/key.pem" SIGN_CERT="$work/cert.der"
check "cargo install --git" installs_with_cargo

check "make install, into a DESTDIR" make_clone install DESTDIR="$work/root" PREFIX=/usr
check "ferry(8) has every option" documents ferry
check "ferryd(8) has every option" documents ferryd
check "ferry-socket(7) is a manual page" \
	grep -iE '^\.TH "ferry.?-socket" "7"' "$usr/share/man/man7/ferry-socket.7"
check "the examples of sockets build with the installed header" builds_socket_examples
check "the Rust API and all examples are installed" has_sources
check "the tutorial builds the Rust pair from the installed source" builds_rust_examples
# shellcheck disable=SC2016 # The arguments are the inner shell's.
check "systemd rates the unit's exposure at 2.5 of 10 or less" in_root \
	bash -c 'mkdir /run && exec "$@"' bash \
	systemd-analyze security --offline=yes --threshold=25 "$usr/lib/systemd/system/ferryd.service"
check "udev accepts the rule" in_root \
	udevadm verify --resolve-names=never "$usr/lib/udev/rules.d/90-ferryd-umad.rules"

run "$top/scripts/vm" --no-build --timeout 3600 --console "$TMP/console" \
	"$top/scripts/tests/install-in-guest" "$work" "$headers" "$kdir"
relay
