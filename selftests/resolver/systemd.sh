#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the shipped systemd units work. A client starts ferryd through its socket, ferryd runs
# unprivileged with only CAP_NET_ADMIN and under seccomp, and reloads and restarts keep clients
# connected.
# Set-up: two softib adapters under OpenSM, and a systemd in mount, PID and cgroup namespaces of its
# own.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

dist=$SELFTESTS/../rust/user/ferryd/dist
require /usr/lib/systemd/systemd
must share_programs
must softib_up 2
must load_module rdma_ferry

mkdir -p "$TMP"/{units/ferryd.service.d,etc/rdma,work,run,cgroup}
cp "$dist"/ferryd.{service,socket} "$TMP/units/"
for target in sysinit basic; do
	printf '%s\n' '[Unit]' DefaultDependencies=no >"$TMP/units/$target.target"
done
printf '%s\n' '[Service]' "StandardOutput=append:$ferryd_log" >"$TMP/units/ferryd.service.d/log.conf"
printf '%s\n' '[settings]' 'sa_max_in_flight = 8' '[[access]]' 'groups = [0, 500]' \
	>"$TMP/etc/rdma/ferryd.toml"
must mount -t cgroup2 none "$TMP/cgroup"
defer umount "$TMP/cgroup"
must mkdir "$TMP/cgroup/ferry-test"
defer await find "$TMP/cgroup/ferry-test" -depth -type d -delete

# Does what an installation and udev would have done, in mounts that only this systemd sees, and
# then starts systemd.
boot() {
	mount -t overlay -o "lowerdir=/etc,upperdir=$TMP/etc,workdir=$TMP/work" overlay /etc &&
		mount -t tmpfs tmpfs /run && mount -t cgroup2 none /sys/fs/cgroup &&
		mount --bind "$TMP/bin" /usr/local/sbin &&
		cp -a /dev/infiniband /run/ && mount -o remount,dev /run &&
		mount --bind /run/infiniband /dev/infiniband && mount --bind /dev/null /dev/console &&
		systemd-sysusers "$1/ferryd.sysusers" &&
		chgrp ferryd /dev/infiniband/umad* && chmod 660 /dev/infiniband/umad* &&
		container=test SYSTEMD_UNIT_PATH=$TMP/units SYSTEMD_GENERATOR_PATH=/nonexistent \
			SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nonexistent \
			exec /usr/lib/systemd/systemd --unit ferryd.socket --log-target kmsg
}
(
	echo 0 >"$TMP/cgroup/ferry-test/cgroup.procs"
	TMP=$TMP exec unshare --kill-child --pid --cgroup --mount-proc \
		bash -c "$(declare -f boot); boot \"\$0\"" "$dist"
) >"$TMP/boot.log" 2>&1 &
container=$!
end_container() { kill -KILL "$container" && wait "$container" 2>/dev/null; }
defer end_container
init=$(await pgrep --parent "$container")

inside() { nsenter --target "$init" --mount --pid --cgroup "$@"; }

check "the socket unit listens" await test -S "/proc/$init/root/run/ferryd.sock" ||
	note "$(<"$TMP/boot.log")"
check "a client starts the service, which reaches the SA for a name" \
	says "dgid: $(softib_gid 1)" inside timeout 60 ib_acme -f n -d softib1 ||
	note "$(<"$ferryd_log")" "$(kernel_log | tail)"
check "it reports that it is ready" await inside systemctl is-active ferryd
status=/proc/$(pgrep --parent "$init" -x ferryd)/status
check "it is not root, has only CAP_NET_ADMIN, and is under seccomp" \
	matches "$(<"$status")" $'Uid:\t[1-9].*CapEff:\t0+1000\nCapBnd:\t0+1000\n.*Seccomp:\t2'
check "it has applied the settings" prints 8 ferry get sa_max_in_flight
check "it sees a client's groups" \
	says "^$(softib_gid 1) " inside setpriv --reuid 1000 --regid 1000 --groups 500 ferry resolve softib1
check "systemctl reload waits for the reload" inside systemctl reload ferryd
check "which has happened" ferryd_logged reloaded

mkfifo "$TMP/go"
inside python3 -BS "$TMP/bin/acm.py" across softib1 "$TMP/go" >"$TMP/client" 2>&1 &
must await has_line ready "$TMP/client"
must inside systemctl restart ferryd
: >"$TMP/go"
check "a client's connection outlives a restart" await has_line 'after 0' "$TMP/client"
