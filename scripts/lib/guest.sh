# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
# The parts from which scripts/vm assembles a guest: its initramfs, modules, shared directories,
# links and QEMU's command line. The plan_* functions read scripts/vm's options from its variables,
# and append to the arrays `qemu` and `sandbox`, which hold the arguments of QEMU and of bubblewrap.

build_initramfs_in_root() {
	local kernel_dir=$1 init=$2 busybox=$3 modules=("$1"/lib/modules/*) file
	rm -rf tree
	mkdir -p tree/{bin,modules}
	cp "$busybox" tree/bin/
	cp "$init" tree/init
	modprobe -d "$kernel_dir" -S "${modules[0]##*/}" --show-depends \
		-a 9pnet_virtio 9p overlay |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r file; do
		xz -dcf "$file" >"tree/modules/${file##*/}.plain"
		echo "/modules/${file##*/}.plain"
	done >tree/modules/order
	(cd tree && find . | cpio --quiet -o -H newc -R 0:0) >initramfs
	rm -r tree
}

# need_initramfs: builds the initramfs unless it is cached, and sets `initramfs` to its path.
need_initramfs() {
	local init=$top/scripts/guest/early-init dir
	dir=$cache/initramfs-$({ echo "$guest_root $kernel_dir"; cat "$init"
		declare -f build_initramfs_in_root; } | digest)
	cached "$dir" "Making the initramfs" \
		call_in_root "$dir" build_initramfs_in_root "$kernel_dir" "$init" \
		"$guest_root/usr/bin/busybox"
	initramfs=$dir/initramfs
}

build_module_tree_in_root() {
	local theirs=("$1"/lib/modules/*) release name
	release=${theirs[0]##*/}
	shift
	rm -rf lib
	mkdir -p "lib/modules/$release/updates"
	for name in kernel extra modules.{order,builtin,builtin.modinfo}; do
		[ ! -e "${theirs[0]}/$name" ] || ln -s "${theirs[0]}/$name" "lib/modules/$release/"
	done
	[ $# = 0 ] || ln -s "$@" "lib/modules/$release/updates/"
	depmod -b . "$release"
}

# need_module_tree KERNEL: sets module_tree to a directory of links to the kernel's modules and
# Ferry's. depmod is slow, so it runs again only when a name or a dependency changes.
need_module_tree() {
	local out=$port_dir/$1 ours=() dir
	mkdir -p "$out"/{module,selftests}
	mapfile -t ours < <(find "$out"/{module,selftests} -name '*.ko' | sort)
	dir=$out/modules-$({ echo "$kernel_dir"
		grep -aoHE '\b(depends|alias)=[[:graph:]]*' /dev/null "${ours[@]}" || :; } | digest)
	cached "$dir" "Indexing the modules" \
		call_in_root "$dir" build_module_tree_in_root "$kernel_dir" "${ours[@]}"
	module_tree=$dir/lib/modules
}

# is_below PATH DIR...: the path is one of the directories, or is inside one.
is_below() {
	local dir
	for dir in "${@:2}"; do
		[[ $1/ != "$dir"/* ]] || return 0
	done
	return 1
}

# share TAG DIR ro|rw: exports the directory to the guest over 9p. QEMU sees it as /share/TAG, which
# needs no quoting.
share() {
	local bind=--bind access=''
	[ "$3" = rw ] || bind=--ro-bind access=,readonly=on
	sandbox+=("$bind" "$2" "/share/$1")
	qemu+=(-virtfs "local,path=/share/$1,mount_tag=$1,security_model=none,multidevs=remap$access")
}

# share_in_place DIR ro|rw: shares the directory, and has the guest mount it at the same path.
share_in_place() {
	local tag=host${#qemu[@]}
	share "$tag" "$1" "$2"
	echo "$tag $2 $1" >>"$exchange/shares"
}

plan_shares() {
	local dir shared=()
	sandbox=(--unshare-net) qemu=()
	share root "$guest_root" ro
	share exchange "$exchange" rw
	while IFS= read -r dir; do
		is_below "$dir" "${shared[@]}" || share_in_place "$dir" ro
		shared+=("$dir")
	done < <(printf '%s\n' "${visible[@]}" | LC_ALL=C sort)
	for dir in "${writable[@]}"; do share_in_place "$(realpath "$dir")" rw; done
}

# The end that connects keeps trying, so either guest may boot first, or again.
plan_links() {
	local n socket role side
	for n in "${!links[@]}"; do
		socket=${links[n]#* } role=server=on side=1
		[ "${links[n]%% *}" = listen ] || role=server=off,reconnect-ms=200 side=2
		sandbox+=(--bind "$(realpath "$(dirname "$socket")")" "/link/$n")
		socket=/link/$n/${socket##*/}
		qemu+=(-netdev "stream,id=link$n,$role,addr.type=unix,addr.path=${socket//,/,,}"
			-device "virtio-net-pci,netdev=link$n,romfile=,mac=02:00:00:00:0$side:$(printf %02x "$n")")
	done
}

plan_serial() {
	[ -n "$serial" ] || return 0
	sandbox+=(--bind "$(realpath "$serial.in")" /serial.in --bind "$(realpath "$serial.out")" /serial.out)
	qemu+=(-serial pipe:/serial)
}

# The guest has the host's TSC. If the host preempts QEMU while the guest times that against the PIT,
# the guest's clock runs many times too fast. Linux shows twice the TSC's MHz as its BogoMIPS.
tsc_parameter() {
	awk '$1 == "flags" { is_constant = / constant_tsc/ }
	     $1 == "bogomips" { if (is_constant) printf "tsc_early_khz=%d\n", $3 * 500; exit }' /proc/cpuinfo
}

# plan_amd64, plan_arm64: set `machine` and `model`, and append to `parameters`.
plan_amd64() {
	machine=(qemu-system-x86_64 -machine "q35,sata=off,smbus=off")
	# Vector registers and byte-wise string instructions are slower to emulate than plain code.
	model=qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+x2apic,+rdrand,+fsgsbase,+pdpe1gb,+smep,+smap
	parameters+=(console=ttyS0 reboot=t no_timer_check tsc=reliable)
	[ -n "$counting" ] || mapfile -t -O ${#parameters[@]} parameters < <(tsc_parameter)
}

plan_arm64() {
	machine=(qemu-system-aarch64 -machine "virt,gic-version=3,acpi=off")
	# It has 16 KiB pages and LSE atomics, but not SVE or pointer authentication, which are slow.
	model=neoverse-n1
	parameters+=(console=ttyAMA0)
}

plan_machine() {
	local machine model
	local parameters=(loglevel=5 panic=-1 oops=panic panic_on_warn=1 nokaslr mitigations=off
		cryptomgr.notests log_buf_len=4M printk.devkmsg=on softlockup_panic=1 hung_task_panic=1
		sysctl.kernel.panic_on_rcu_stall=1 dummy.numdummies=0)
	# An emulator pays dearly for clearing pages, and for programs that move at every start.
	parameters+=(init_on_alloc=0 transparent_hugepage=never norandmaps)
	[ -n "$kmemleak" ] || parameters+=(kmemleak=off)
	"plan_$arch"
	parameters+=("${appended[@]}")
	if [ -n "$counting" ]; then
		qemu+=(-accel "tcg,thread=single" -icount "shift=0,sleep=off" -cpu "$model")
	# /dev/kvm can exist on a CPU that cannot use it, and then the guest hangs.
	elif [[ $arch = amd64 && -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then
		sandbox+=(--dev-bind /dev/kvm /dev/kvm)
		qemu+=(-accel kvm -cpu host)
	elif [ -n "$parallel" ]; then
		qemu+=(-accel "tcg,thread=multi" -cpu "$model")
	else
		# With a thread each, one CPU spins whenever the host keeps the other waiting.
		qemu+=(-accel "tcg,thread=single" -cpu "$model")
	fi
	qemu=("${machine[@]}" -nodefaults -display none -nic none -no-reboot -smp "$cpus" -m "$memory"
		-serial file:/share/exchange/console -kernel "$kernel_dir/vmlinuz" -initrd "$initramfs"
		-append "${parameters[*]}" "${qemu[@]}")
}

boot_to_shell() {
	plan_machine
	in_root "${sandbox[@]}" -- "${qemu[@]}" -chardev stdio,id=shell,signal=off \
		-serial chardev:shell
}

relay_output_in_root() {
	"$@" </dev/null &
	local guest=$!
	tail -c +1 -f -s 0.1 --pid "$guest" /share/exchange/stderr >&2 &
	tail -c +1 -f -s 0.1 --pid "$guest" /share/exchange/stdout &
	wait "$guest"
	local status=$?
	wait
	return "$status"
}

# The guest enforces the script's time limit itself. The longer limit here catches a stuck kernel.
boot_to_script() {
	plan_machine
	in_root "${sandbox[@]}" -- bash -c "$(declare -f relay_output_in_root); \"\$@\"" bash \
		relay_output_in_root timeout --foreground -k 10 $((timeout + 180 * slowdown)) "${qemu[@]}"
}
