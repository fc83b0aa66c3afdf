# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
# The two kernels. Each has a directory in the cache that holds vmlinuz, build/
# (a KDIR) and lib/modules/.

download=$cache/linux-$KERNEL_SERIES-$DEBIAN_SUITE
linux=$download/source

# Runs in the root. Backports keeps only recent kernels, and the packages of one
# version do not all arrive together, so take the newest that is complete.
download_linux_in_root() {
	local series=$1 apt version release packages
	apt=(-o Dir::State::lists=/tmp/lists -o Dir::Cache=/tmp -o APT::Sandbox::User=root
		-o Acquire::Retries=3)
	mkdir -p /tmp/lists/partial
	apt-get "${apt[@]}" --error-on=any update
	for version in $(apt-cache "${apt[@]}" madison "linux-source-$series" |
		awk '{ print $3 }' | sort -urV); do
		release=$(apt-cache "${apt[@]}" pkgnames "linux-headers-${version%%-*}+" |
			sed -nE 's/^linux-headers-([^-]+-amd64)$/\1/p' | sort -V | tail -n 1)
		packages=("linux-source-$series=$version"
			"linux-"{headers,binary-unsigned,modules}"-$release=$version")
		if [ -n "$release" ] && apt-get "${apt[@]}" download "${packages[@]}"; then
			echo "$version" >version
			echo "$release" >release
			return
		fi
		rm -f ./*.deb
	done
	echo "Debian's backports have no complete Linux $series any more." \
		"Name a series that they have in scripts/config/settings."
	return 1
}

unpack_linux_in_root() {
	for deb in ./*.deb; do dpkg-deb -x "$deb" debian; done
	mkdir source
	tar -x -I 'xz -T0' -f debian/usr/src/linux-source-*.tar.xz -C source --strip-components=1
	rm ./*.deb debian/usr/src/linux-source-*.tar.xz
}

# call_in_root DIR FUNCTION ARGUMENT...: runs a shell function inside the root, in that directory.
# The function can use no other function or variable of this shell.
call_in_root() {
	local dir=$1
	shift
	in_root -- env -C "$dir" bash -euo pipefail -c "$(declare -f "$1"); \"\$@\"" bash "$@"
}

fetch_linux() {
	empty_dir "$download"
	call_in_root "$download" download_linux_in_root "$KERNEL_SERIES"
	call_in_root "$download" unpack_linux_in_root
}

need_linux() {
	need_root
	cached "$download" "Fetching Linux $KERNEL_SERIES (about 1 minute)" fetch_linux
}

# Debian's headers leave out the Rust metadata. Building it again from the same
# source, configuration and compiler gives the same symbol names.
build_stock_in_root() {
	local download=$1 release headers variables modules
	release=$(cat "$download/release")
	headers=$download/debian/usr/src/linux-headers-$release
	modules=$PWD/lib/modules/$release
	# shellcheck disable=SC2016
	read -ra variables < <(make -sf "$headers/.kernelvariables" --eval \
		'all:; @echo $(foreach v,ARCH CROSS_COMPILE CC KERNELRELEASE,$v=$(strip $($v)))')

	mkdir -p build
	cp "$headers/.config" "$headers/.kernelvariables" build/
	make -C "$download/source" O="$PWD/build" -j"$(nproc)" "${variables[@]}" \
		olddefconfig modules_prepare
	cp "$headers/Module.symvers" build/

	rm -rf lib drivers
	mkdir -p lib/modules drivers
	cp -al "$download/debian/usr/lib/modules/$release" lib/modules/
	cp "$(find "$download/debian" -type f -name 'vmlinuz*' -print -quit)" vmlinuz

	cp -r "$download"/source/drivers/infiniband/{sw/siw,ulp/rtrs} drivers/
	echo 'obj-m := siw/ rtrs/' >drivers/Kbuild
	make -C build M="$PWD/drivers" -j"$(nproc)" "${variables[@]}" CONFIG_RDMA_SIW=m \
		CONFIG_INFINIBAND_RTRS{,_CLIENT,_SERVER}=m modules
	mkdir -p "$modules/extra"
	find drivers -name '*.ko' -exec cp -t "$modules/extra" {} +
	strip --strip-debug "$modules"/extra/*.ko
	depmod -b . "$release"
}

build_debug_in_root() {
	local download=$1 fragment=$2 make lost
	make=(make -C "$download/source" O="$PWD/build" -j"$(nproc)" LLVM=1)
	"${make[@]}" tinyconfig
	"$download/source/scripts/kconfig/merge_config.sh" -Q -m -O build build/.config "$fragment"
	"${make[@]}" olddefconfig
	if lost=$(grep '^CONFIG_' "$fragment" | grep -vxFf build/.config); then
		printf 'These options did not take effect:\n%s\n' "$lost"
		return 1
	fi
	# Most of a test's time goes into starting programs and into the checkers themselves. That code
	# touches Ferry's memory only under a lock, which KASAN still checks, so it is left plain.
	local plain='arch/x86/% drivers/acpi/% drivers/virtio/% fs fs/% kernel/module kernel/rcu'
	plain+=' kernel/sched mm net/9p %/extable.o %/fork.o %/lockdep.o %/maple_tree.o %/stacktrace.o'
	plain+=' %/trace_preemptirq.o'
	export KASAN_SANITIZE="\$(if \$(filter $plain,\$(obj) \$@),n)"
	# Each of rxe's 1024 GIDs has three files in sysfs for each namespace, which takes seconds here.
	printf '%s\n' '#include "rxe.h"' '#define RXE_PORT_GID_TBL_LEN 64' >few-gids.h
	make+=(CFLAGS_rxe.o="-include $PWD/few-gids.h")
	# siw takes sk_callback_lock with softirqs on. After that, lockdep reports the close of any TCP
	# listener with a connection in its queue, and checks nothing more.
	printf '%s\n' '#include <linux/spinlock.h>' '#undef read_lock' '#undef read_unlock' \
		'#define read_lock read_lock_bh' '#define read_unlock read_unlock_bh' >siw-locks.h
	make+=(CFLAGS_siw_{cm,qp}.o="-include $PWD/siw-locks.h")
	"${make[@]}" bzImage modules
	"${make[@]}" INSTALL_MOD_PATH="$PWD" modules_install
	cp build/arch/x86/boot/bzImage vmlinuz
}

compiler_versions() {
	awk '/^Package: / { name = $2 }
	     /^Version: / && name ~ /^(rustc|bindgen|gcc-[0-9]+|clang-[0-9]+)$/ { print name, $2 }' \
		"$root/var/lib/dpkg/status"
}

# need_kernel stock|debug: builds the kernel unless it is cached, and sets kernel_dir to its
# directory.
need_kernel() {
	local fragment=$top/scripts/config/debug.config inputs
	[[ $1 = @(stock|debug) ]] || die "no kernel is called '$1'; choose stock or debug"
	need_linux
	inputs="$(cat "$download/version") $(compiler_versions) $(declare -f "build_$1_in_root" |
		tr -d '[:space:]')"
	if [ "$1" = stock ]; then
		kernel_dir=$cache/stock-$(digest <<<"$inputs")
		cached "$kernel_dir" "Preparing Debian's kernel for Rust modules (about 2 minutes)" \
			call_in_root "$kernel_dir" build_stock_in_root "$download"
	else
		kernel_dir=$cache/debug-$(digest <<<"$inputs $(without_comments "$fragment")")
		cached "$kernel_dir" "Building the debug kernel (about 25 minutes on 2 cores)" \
			call_in_root "$kernel_dir" build_debug_in_root "$download" "$fragment"
	fi
}
