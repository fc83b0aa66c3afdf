# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# For a test on the host that drives the guests a and b, which two links join. Each runs
# the node of its name, so the functions of msg/lib.sh work as they do within one guest.

# shellcheck source=selftests/lib-ktap.sh
. "${BASH_SOURCE[0]%/*}/../../lib-ktap.sh"
# shellcheck source=selftests/lib-kernel.sh
. "$SELFTESTS/lib-kernel.sh"
# shellcheck source=selftests/lib-table.sh
. "$SELFTESTS/lib-table.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"
# shellcheck source=selftests/ha/lib-lanes.sh
. "$SELFTESTS/ha/lib-lanes.sh"

shopt -s extglob
[ "${FERRY_KERNEL:=stock}" != debug ] || FERRY_SLOWDOWN=3
a=a b=b
address=([a]=10.0.0.1 [b]=10.0.0.2)
addresses=([a]="10.0.0.1,10.0.1.1" [b]="10.0.0.2,10.0.1.2")
declare -A to_guest=() from_guest=()

for guest in a b; do
	mkfifo "$TMP/$guest".{in,out}
	exec {fd}<>"$TMP/$guest.in" && to_guest[$guest]=$fd
	exec {fd}<>"$TMP/$guest.out" && from_guest[$guest]=$fd
	defer guest_discard "$guest"
done

# guest_start GUEST: guest_answer then waits until it is up. Its state is in files, since
# a scenario is a subshell.
guest_start() {
	local role=--listen host=1

	[ "$1" = a ] || role=--connect host=2
	rm -f "$TMP/$1.status"
	(
		set +e
		trap - ERR
		"$SELFTESTS/../scripts/vm" --no-build --no-kmemleak --kernel "$FERRY_KERNEL" --memory 1024 \
			--hostname "$1" "$role" "$TMP/link0" "$role" "$TMP/link1" --serial "$TMP/$1" \
			--console "$TMP/$1.console" "$SELFTESTS/ha/pair/lib-agent.sh" "$host"
		echo $? >"$TMP/$1.status"
	) >"$TMP/$1.log" 2>&1 </dev/null &
	echo $! >"$TMP/$1.pid"
}

guest_ended() { [ -s "$TMP/$1.status" ]; }

# guest_answer GUEST: prints the output of its command, and returns the status.
guest_answer() {
	local line='' part deadline=$((SECONDS + 300 * FERRY_SLOWDOWN))

	until guest_ended "$1" || ((SECONDS > deadline)); do
		IFS= read -r -t 1 -u "${from_guest[$1]}" part || { line+=$part && continue; }
		line+=$part
		case $line in
		"status "*) return "${line#status }" ;;
		"> "*) echo "${line#> }" ;;
		esac
		line=''
	done
	note "guest $1 does not answer:"$'\n'"$(tail -n 100 "$TMP/$1.log")"
	return 1
}

# on GUEST COMMAND...: a program, or a function of lib.sh or msg/lib.sh.
on() {
	local words=("${@:2}")

	echo "${words[*]@Q}" >&"${to_guest[$1]}" && guest_answer "$1"
}

# qemu_below PID: prints the ID of the QEMU that it has started.
qemu_below() {
	local pid name

	while read -r pid name; do
		if [[ $name = qemu-system* ]]; then echo "$pid"; else qemu_below "$pid"; fi
	done < <(ps -o pid=,comm= --ppid "$1" || :)
}

# guest_signal GUEST STOP|CONT|KILL
guest_signal() { kill "-$2" "$(qemu_below "$(<"$TMP/$1.pid")")"; }

# guest_kill GUEST: as if it lost power. Fails if its kernel had reported a fault.
guest_kill() {
	guest_signal "$1" KILL && await guest_ended "$1" && not kernel_faults <"$TMP/$1.console"
}

# guest_stop GUEST: fails unless it ends cleanly.
guest_stop() {
	echo end >&"${to_guest[$1]}"
	await guest_ended "$1" && prints 0 cat "$TMP/$1.status" || ! cat "$TMP/$1.log"
}

# Its QEMU may have yet to start.
guest_discard() { [ ! -e "$TMP/$1.pid" ] || await guest_is_gone "$1"; }

guest_is_gone() { guest_ended "$1" || { guest_signal "$1" KILL && false; }; }

# These take the place of the functions that reach into the one guest.

ferry_at() { on "$1" ferry "${@:2}"; }

# A command goes to b if it names b as its node or client, or an end that b has accepted.
ulp() {
	local commands command guest

	IFS=';' read -ra commands <<<"$*"
	for command in "${commands[@]}"; do
		guest=a
		[[ ! "$command " =~ ^\ *[a-z]+\ (b|[a-z_0-9]+\.[0-9]+)\ |\ (client|node)=b\  ]] || guest=b
		on "$guest" ulp "$command" >&2 || return
	done
}

end_fetch() {
	local guest=a

	[[ $1 != *.* ]] || guest=b
	on "$guest" end_fetch "$1" >&2 && REPLY=$(on "$guest" eval "echo \"\$(<$ulp_dir/ends/$1)\"")
}

scenario_end() {
	local status=$1 guest

	[ "$status" = 0 ] || cat "$TMP/scenario"
	for guest in a b; do
		guest_signal "$guest" CONT
		[ "$status" = 0 ] || on "$guest" eval 'ends_show; ferry lane list --all; kernel_log | tail -n 6'
	done
	for guest in a b; do on "$guest" ulp reset || status=1; done
	return "$status"
}
