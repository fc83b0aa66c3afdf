# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# A softib subnet under OpenSM. Source this after selftests/lib.sh.
# CA is the index of an adapter. Documentation/softib.rst lists the controls.

softib_controls=/sys/kernel/debug/softib
softib_run=/run/softib
softib_cas=0
# shellcheck disable=SC2034 # For the tests that try each.
softib_drivers=(mlx5 irdma bnxt_re hns hns_hip08 ionic erdma)
declare -A sm_pid=()

# softib_load COUNT: loads that many adapters, and undoes it all at exit.
softib_load() {
	softib_cas=$1
	mkdir -p "$softib_run"
	modprobe ib_umad && modprobe softib num_cas="$1" && defer softib_unload
}

# softib_up COUNT [OPTION...]: an active subnet, managed from adapter 0.
softib_up() {
	softib_load "$1" && sm_start 0 "${@:2}" && await_subnet 0
}

# IPoIB goes before OpenSM, or each of its multicast leaves has to time out.
softib_unload() {
	local ca

	[ -d "$softib_controls" ] || return 0
	softib_faults_clear
	for ca in "${!sm_pid[@]}"; do sm_resume "$ca"; done
	[ ! -d /sys/module/ib_ipoib ] || rmmod ib_ipoib
	for ca in "${!sm_pid[@]}"; do sm_stop "$ca"; done
	rm -rf "$softib_run"
	rmmod softib
}

# softib_profile CA[,CA...] DRIVER [LIMIT=VALUE...]: replaces those adapters with
# ones that have the limits of that driver, or of `softib`. None may run an OpenSM.
softib_profile() {
	local ca cas spec="${*:2}" parameter=/sys/module/softib/parameters/profile

	IFS=, read -ra cas <<<"$1"
	echo "${spec// /,}" >$parameter || return
	for ca in "${cas[@]}"; do softib_present "$ca" 0 && softib_present "$ca" 1 || return; done
	echo softib >$parameter
	# OpenSM ignores a switch's traps after ten in quick succession.
	for ca in "${!sm_pid[@]}"; do sm_sweep "$ca"; done
	for ca in "${cas[@]}"; do await softib_active "$ca" || return; done
}

softib_gid() { printf 'fe80::200:0:0:%x01\n' $(($1 + 1)); }
softib_guid() { printf '0x020000000000%02x01\n' $(($1 + 1)); }

# softib_port CA FILE: a port attribute from sysfs.
softib_port() {
	local value

	read -r value <"/sys/class/infiniband/softib$1/ports/1/$2" && echo "$value"
}

softib_lid() { echo $(($(softib_port "$1" lid))); }
softib_sm_lid() { echo $(($(softib_port "$1" sm_lid))); }
softib_has_lid() { [ "$(softib_lid "$1")" = "$2" ]; }

softib_active() {
	local state file=/sys/class/infiniband/softib$1/ports/1/state

	[ -e "$file" ] && read -r state <"$file" && [ "$state" = "4: ACTIVE" ]
}

# softib_has_pkey CA PKEY: for example 0x8001, or 0x0001 for a limited member.
softib_has_pkey() { grep -qsx "$2" "/sys/class/infiniband/softib$1"/ports/1/pkeys/*; }

# softib_get CA CONTROL, softib_set CA CONTROL VALUE
softib_get() {
	local value

	read -r value <"$softib_controls/softib$1/$2" && echo "$value"
}

softib_set() { echo "$3" >"$softib_controls/softib$1/$2"; }

# softib_is CA CONTROL OPERATOR VALUE: a condition for `await` and `check`.
softib_is() { test "$(softib_get "$1" "$2")" "$3" "$4"; }

# softib_plug CA 0|1: pulls the cable or plugs it in.
softib_plug() { softib_set "$1" link "$2"; }

# softib_present CA 0|1: removes the ib_device or adds it again.
softib_present() { softib_set "$1" present "$2"; }

# sa_count [CA [COUNTER]]: by default PathRecord requests, of all adapters.
sa_count() {
	local file value sum=0

	# shellcheck disable=SC2231 # The default is a pattern.
	for file in "$softib_controls"/softib${1:-*}/"sa_${2:-path_requests}"; do
		read -r value <"$file" || return
		sum=$((sum + value))
	done
	echo "$sum"
}

sa_reset() {
	local file

	for file in "$softib_controls"/*/sa_*; do echo 0 >"$file"; done
}

# sa_fault CA requests|replies|reports drop|hold|delay_ms|status|attribute|skip VALUE
sa_fault() { softib_set "$1" "faults/$2/$3" "$4"; }

sa_faults_clear() {
	local file

	for file in "$softib_controls"/*/faults/*/clear; do
		[ ! -e "$file" ] || echo 1 >"$file"
	done
}

# Ends every fault but a pulled cable and a removed adapter.
softib_faults_clear() {
	local file

	sa_faults_clear
	for file in "$softib_controls"/*/{blackhole,stall_cm,stall_dereg,fail_create_qp} \
		"$softib_controls"/*/{fail_map_sg,alloc_mr_ms} \
		"$softib_controls"/*/rc/{mute,hold,delay_ms,timeout_ms,bytes_per_s}; do
		echo 0 >"$file"
	done
	for file in "$softib_controls"/*/speed_mbps; do echo 10000 >"$file"; done
}

sm_log() { echo "$softib_run/sm$1/log"; }

# sm_start CA [OPTION...]: runs OpenSM there. An OPTION is one of its arguments,
# or KEY=VALUE for its configuration file. A standby takes over in about 4 s.
sm_start() {
	local ca=$1 dir=$softib_run/sm$1 option arguments=()

	mkdir -p "$dir"
	: >"$dir/log"
	printf '%s\n' "sminfo_polling_timeout 1000" "polling_retry_number 3" \
		"transaction_timeout 1000" "force_log_flush TRUE" "sa_db_dump TRUE" \
		"dump_files_dir $dir" >"$dir/conf"
	for option in "${@:2}"; do
		case $option in
		[a-z]*=*) echo "${option/=/ }" >>"$dir/conf" ;;
		*) arguments+=("$option") ;;
		esac
	done
	OSM_CACHE_DIR=$dir opensm -F "$dir/conf" -f "$dir/log" -g "$(softib_guid "$ca")" \
		"${arguments[@]}" >"$dir/output" 2>&1 &
	sm_pid[$ca]=$!
}

# sm_stop CA: OpenSM dies at once, as in a crash.
sm_stop() {
	kill -KILL "${sm_pid[$1]}"
	wait "${sm_pid[$1]}" 2>/dev/null
	unset "sm_pid[$1]"
}

sm_stopped() { ! grep -h '^State:' "/proc/${sm_pid[$1]}"/task/*/status | grep -qv stopped; }

# While OpenSM is paused, requests queue up for it and no port sees an event.
sm_pause() { kill -STOP "${sm_pid[$1]}" && await sm_stopped "$1"; }
sm_resume() { kill -CONT "${sm_pid[$1]}"; }

# sm_sweep CA: OpenSM reads its partition and QoS files again, and applies them.
sm_sweep() { kill -HUP "${sm_pid[$1]}"; }

sm_is_master() { grep -qs 'SUBNET UP' "$(sm_log "$1")"; }
sm_is_standby() { grep -qs 'Entering STANDBY' "$(sm_log "$1")"; }

# await_subnet CA: until the OpenSM there is master, and every link is active.
await_subnet() {
	local ca

	await sm_is_master "$1" || return
	for ((ca = 0; ca < softib_cas; ca++)); do
		if softib_is "$ca" link = 1 && [ -e "/sys/class/infiniband/softib$ca" ]; then
			await softib_active "$ca" || return
		fi
	done
}

# sm_move_lid SM_CA CA LID [OPTION...]: restarts OpenSM so that it gives one
# adapter another LID. No other port sees an event or gets a notice. Multicast
# groups live on, and subscriptions are lost.
sm_move_lid() {
	local ca lid dir=$softib_run/sm$1

	# OpenSM dumps its database when it is asked to end.
	stop_process "${sm_pid[$1]}"
	unset "sm_pid[$1]"
	sed '/^InformInfo/d' "$dir/opensm-sa.dump" >"$dir/groups" || return
	for ((ca = 0; ca < softib_cas; ca++)); do
		lid=$(softib_lid "$ca")
		[ "$ca" != "$2" ] || lid=$3
		printf '%s 0x%04x 0x%04x\n\n' "$(softib_guid "$ca")" "$lid" "$lid"
	done >"$dir/guid2lid"
	sm_start "$1" no_clients_rereg=TRUE "sa_db_file=$dir/groups" "${@:4}"
	await_subnet "$1" && await softib_has_lid "$2" "$3"
}

# sa_path FROM TO [SAQUERY_OPTION...]: the SA's first record, as FIELD=VALUE
# lines. Fails if there is none. It counts as a request of adapter FROM.
sa_path() {
	local line found=1

	while read -r line; do
		[[ $line =~ ^([a-z_0-9]+)\.\.+(.*)$ ]] || continue
		echo "${BASH_REMATCH[1]}=${BASH_REMATCH[2]}"
		found=0
		[ "${BASH_REMATCH[1]}" != preference ] || break
	done < <(saquery -C "softib$1" -t 5000 -p \
		--sgid-to-dgid "$(softib_gid "$1")-$(softib_gid "$2")" "${@:3}")
	return $found
}

# sa_path_field FIELD FROM TO [SAQUERY_OPTION...]
sa_path_field() {
	local record

	record=$(sa_path "${@:2}") && [[ $'\n'$record =~ $'\n'$1=([^$'\n']*) ]] &&
		echo "${BASH_REMATCH[1]}"
}

# ipoib_up CA: puts its interface, as ib<CA> with the address 192.0.2.<CA + 1>,
# into the new network namespace ib<CA>.
ipoib_up() {
	local interfaces

	modprobe ib_ipoib || return
	interfaces=$(grep -l "$(printf '02:00:00:00:00:00:%02x:01$' $(($1 + 1)))" \
		/sys/class/net/*/address) || return
	interfaces=${interfaces%/address}
	ip netns add "ib$1" && defer ip netns delete "ib$1" &&
		ip link set "${interfaces##*/}" netns "ib$1" name "ib$1" &&
		ip -n "ib$1" address add "192.0.2.$(($1 + 1))/24" dev "ib$1" &&
		ip -n "ib$1" link set "ib$1" up &&
		await ipoib_has_carrier "$1"
}

ipoib_has_carrier() { [[ $(ip -n "ib$1" link show "ib$1") = *LOWER_UP* ]]; }

# ipoib_reaches FROM TO
ipoib_reaches() { ip netns exec "ib$1" ping -q -c 1 -W 1 "192.0.2.$(($2 + 1))" >/dev/null; }
