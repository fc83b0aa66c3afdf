# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# A software InfiniBand subnet: softib's adapters, their controls, OpenSM and IPoIB. system.sh
# sources this file. CA is an adapter's index, and Documentation/softib.rst lists the controls.
#
# Globals:
#   softib_controls  softib's directory in debugfs
#   softib_run       the directory that holds a subdirectory of files for each OpenSM
#   softib_cas       the number of adapters
#   softib_drivers   the real drivers whose limits an adapter can imitate
#   sm_pid           by CA, the process ID of the OpenSM that runs there

softib_controls=/sys/kernel/debug/softib
softib_run=/run/softib
softib_cas=0
softib_drivers=(mlx5 irdma bnxt_re hns hns_hip08 ionic erdma)
declare -A sm_pid=()

#
# Adapters
#

# softib_load COUNT [PARAMETER...]: loads softib with that many adapters and no OpenSM, and defers
# softib_unload.
softib_load() {
	softib_cas=$1
	mkdir -p "$softib_run"
	modprobe ib_umad && modprobe softib num_cas="$1" "${@:2}" && defer softib_unload
}

# softib_up COUNT [SM-OPTION...]: loads softib, starts OpenSM on adapter 0, and waits until the
# subnet is active.
softib_up() {
	softib_load "$1" && sm_start 0 "${@:2}" && await_subnet 0
}

# softib_change LINE...: changes the topology, with commands that Documentation/softib.rst lists.
softib_change() { printf '%s\n' "$@" >"$softib_controls/topology"; }

# softib_cable FILE: adds the switches, hosts and cables of a file in ibnetdiscover's format.
softib_cable() {
	awk -f "$SELFTESTS/softib/ibnetdiscover.awk" "$1" >"$softib_run/commands" &&
		cat "$softib_run/commands" >"$softib_controls/topology"
}

# softib_unload: stops every OpenSM, and removes softib. IPoIB is removed before OpenSM stops, or
# else each request to leave a multicast group would have to time out.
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

# softib_profile CA[,CA...] DRIVER [LIMIT=VALUE...]: replaces those adapters with ones that have the
# driver's limits. The driver `softib` has the default limits. None of the adapters may be running
# an OpenSM.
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

# softib_gid CA, softib_guid CA: prints the GID or the GUID of the adapter's port.
softib_gid() { printf 'fe80::200:0:0:%x01\n' $(($1 + 1)); }
softib_guid() { printf '0x020000000000%02x01\n' $(($1 + 1)); }

# softib_port CA FILE: prints an attribute of the port from sysfs.
softib_port() {
	local value

	read -r value <"/sys/class/infiniband/softib$1/ports/1/$2" && echo "$value"
}

# softib_lid CA, softib_sm_lid CA: prints the port's own LID, or the LID of its SM.
softib_lid() { echo $(($(softib_port "$1" lid))); }
softib_sm_lid() { echo $(($(softib_port "$1" sm_lid))); }

# softib_has_lid CA LID: the port has that LID.
softib_has_lid() { [ "$(softib_lid "$1")" = "$2" ]; }

# softib_active CA: the adapter exists, and its port is active.
softib_active() {
	local state file=/sys/class/infiniband/softib$1/ports/1/state

	[ -e "$file" ] && read -r state <"$file" && [ "$state" = "4: ACTIVE" ]
}

# softib_has_pkey CA PKEY: the port has the P_Key, such as 0x8001, or 0x0001 for a limited member.
softib_has_pkey() { grep -qsx "$2" "/sys/class/infiniband/softib$1"/ports/1/pkeys/*; }

# softib_get CA CONTROL: prints the control's value.
softib_get() {
	local value

	read -r value <"$softib_controls/softib$1/$2" && echo "$value"
}

# softib_set CA CONTROL VALUE: writes the control.
softib_set() { echo "$3" >"$softib_controls/softib$1/$2"; }

# with_dma_faults CHECKER TITLE COMMAND...: for a check that sets fail_map_sg or bad_lengths.
with_dma_faults() { given softib_has_dma_faults "the kernel lacks CONFIG_ARCH_HAS_DMA_OPS" "$@"; }
softib_has_dma_faults() { softib_set 1 bad_lengths 1 2>/dev/null && softib_set 1 bad_lengths 0; }

# softib_is CA CONTROL OPERATOR VALUE: compares the control's value, as `test` does.
softib_is() { test "$(softib_get "$1" "$2")" "$3" "$4"; }

# softib_plug CA 0|1: pulls the cable or plugs it in.
softib_plug() { softib_set "$1" link "$2"; }

# softib_present CA 0|1: removes the ib_device or adds it again.
softib_present() { softib_set "$1" present "$2"; }

# softib_faults_clear: ends every fault except a pulled cable and a removed adapter.
softib_faults_clear() {
	local file

	sa_faults_clear
	for file in "$softib_controls"/*/{blackhole,stall_cm,stall_dereg,fail_create_qp} \
		"$softib_controls"/*/{fail_map_sg,bad_lengths,alloc_mr_ms} \
		"$softib_controls"/*/rc/{mute,hold,delay_ms,timeout_ms,bytes_per_s}; do
		echo 0 >"$file"
	done
	for file in "$softib_controls"/*/speed_mbps; do echo 10000 >"$file"; done
}

#
# The subnet administrator (SA)
#

# sa_count [CA [COUNTER]]: prints the counter sa_COUNTER, by default that of PathRecord requests. If
# CA is empty or '*', it prints the sum over all adapters.
sa_count() {
	local file value sum=0

	# shellcheck disable=SC2231 # The default is a pattern.
	for file in "$softib_controls"/softib${1:-*}/"sa_${2:-path_requests}"; do
		read -r value <"$file" || return
		sum=$((sum + value))
	done
	echo "$sum"
}

# sa_reset: sets every SA counter of every adapter to 0.
sa_reset() {
	local file

	for file in "$softib_controls"/*/sa_*; do echo 0 >"$file"; done
}

# asks_sa COUNT COMMAND...: the command succeeds, and meanwhile exactly COUNT PathRecord requests
# reach the SA.
asks_sa() {
	local before

	before=$(sa_count '*') && "${@:2}" && equal "requests=$(($(sa_count '*') - before))" "requests=$1"
}

# sa_fault CA requests|replies|reports drop|hold|delay_ms|status|attribute|skip VALUE: sets a fault
# in one stream of MADs between the adapter and the SA.
sa_fault() {
	softib_set "$1" "faults/$2/$3" "$4" || return
	# Until now any MAD has matched. ib_sa asks for ClassPortInfo a second after a port comes up.
	[ "$3" != attribute ] || softib_set "$1" "faults/$2/matched" 0
}

# sa_faults_clear: ends the faults that sa_fault has set, on all adapters.
sa_faults_clear() {
	local file

	for file in "$softib_controls"/*/faults/*/clear; do
		[ ! -e "$file" ] || echo 1 >"$file"
	done
}

# sa_path FROM-CA TO-CA [SAQUERY-OPTION...]: prints the SA's first record as FIELD=VALUE lines, and
# fails if there is none. The request is counted for the adapter FROM-CA.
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

# sa_path_field FIELD FROM-CA TO-CA [SAQUERY-OPTION...]: prints one field of that record.
sa_path_field() {
	local record

	record=$(sa_path "${@:2}") && [[ $'\n'$record =~ $'\n'$1=([^$'\n']*) ]] &&
		echo "${BASH_REMATCH[1]}"
}

#
# OpenSM. Only the shell that has started an OpenSM can stop it, so a scenario's subshell cannot.
#

# sm_start CA [SM-OPTION...]: starts OpenSM on the adapter. An option is an argument of opensm, or
# KEY=VALUE for its configuration file. A standby takes over in about 4 seconds.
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

# sm_stop CA: kills OpenSM, as in a crash.
sm_stop() {
	kill -KILL "${sm_pid[$1]}"
	wait "${sm_pid[$1]}" 2>/dev/null
	unset "sm_pid[$1]"
}

sm_stopped() { ! grep -h '^State:' "/proc/${sm_pid[$1]}"/task/*/status | grep -qv stopped; }

# sm_pause CA, sm_resume CA: stops or continues the process. While OpenSM is paused, requests queue
# up for it and no port sees an event.
sm_pause() { kill -STOP "${sm_pid[$1]}" && await sm_stopped "$1"; }
sm_resume() { kill -CONT "${sm_pid[$1]}"; }

# sm_pause_scoped CA: pauses OpenSM, and defers resuming it.
sm_pause_scoped() { sm_pause "$1" && defer sm_resume "$1"; }

# sm_sweep CA: makes OpenSM sweep the subnet, and apply its partition and QoS files again.
sm_sweep() { kill -HUP "${sm_pid[$1]}"; }

# sm_is_master CA, sm_is_standby CA: the OpenSM there has logged that it has reached that state.
sm_is_master() { grep -qs 'SUBNET UP' "$softib_run/sm$1/log"; }
sm_is_standby() { grep -qs 'Entering STANDBY' "$softib_run/sm$1/log"; }

# await_subnet CA: waits until the OpenSM there is master, and every connected port is active.
await_subnet() {
	local ca

	await sm_is_master "$1" || return
	for ((ca = 0; ca < softib_cas; ca++)); do
		if softib_is "$ca" link = 1 && [ -e "/sys/class/infiniband/softib$ca" ]; then
			await softib_active "$ca" || return
		fi
	done
}

# sm_move_lid SM-CA CA LID [SM-OPTION...]: restarts OpenSM so that it gives one adapter another LID.
# No other port sees an event or gets a notice. Multicast groups survive, and subscriptions are
# lost.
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

#
# IPoIB
#

# ipoib_up CA: moves the adapter's IPoIB interface into the new network namespace ib<CA>, names it
# ib<CA>, and gives it the address 192.0.2.<CA + 1>.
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

# ipoib_has_carrier CA: that interface has a carrier.
ipoib_has_carrier() { [[ $(ip -n "ib$1" link show "ib$1") = *LOWER_UP* ]]; }

# ipoib_reaches FROM-CA TO-CA: one ping gets its reply.
ipoib_reaches() { ip netns exec "ib$1" ping -q -c 1 -W 1 "192.0.2.$(($2 + 1))" >/dev/null; }
