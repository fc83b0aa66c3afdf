#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that no message is lost, repeated or reordered, and that traffic never stalls, under a
# random schedule of faults. FERRY_SOAK_SEED fixes the schedule, and FERRY_SOAK_SECONDS its length;
# scripts/soak sets both.
# Set-up: two nodes under load, on two RoCE rails and one InfiniBand rail, with ferryd and a key.
#
# kernels: debug
# long: on
# timeout: 600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

: "${FERRY_SOAK_SEED:=1}" "${FERRY_SOAK_SECONDS:=45}"

# A round starts two nodes and their traffic, injects some faults, and finishes with one of the
# endings. Its steps are subshells, so every random choice is made in this shell and passed to them.
rails=(rxe0 rxe1 ib0)
faults=(blackhole link_down one_way loss delay unplug flap disable reconnect rules key_rotation
	double_fault partition sm_restart ferryd_restart)
endings=(node_restart node_crash module_reload)
faults_per_round=5
# The last size is large enough to be striped.
load_bulk=0-10,5000-5010,270000
# shellcheck disable=SC2034 # draw() takes their names.
fault_deck=() ending_deck=()
declare -A injected=()
errors=0

# draw DECK CHOICE...: sets REPLY to a random choice. The array named DECK holds the choices that
# are left, so that none is repeated before all have been drawn.
draw() {
	local -n deck=$1
	local at

	((${#deck[@]})) || deck=("${@:2}")
	at=$((RANDOM % ${#deck[@]}))
	REPLY=${deck[at]}
	deck=("${deck[@]:0:at}" "${deck[@]:at+1}")
}

# step FUNCTION [ARGUMENT...]: runs the function under `set -e`, unless the round has failed
# already, and sets `failed` if it fails. Do not call `step` as a condition, which would disable
# `set -e`.
step() {
	local status

	[ -z "$failed" ] || return 0
	(
		set -eE
		trap 'echo "${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND"' ERR
		"$@"
	) >"$TMP/step" 2>&1
	status=$?
	[ "$status" = 0 ] && return
	failed=$*
	note "$(tail -n 30 "$TMP/step" && ends_show && ferry_at a lane list --all &&
		ferry_at b lane list --all && kernel_log | tail -n 10)"
}

ferryd_up() {
	: >"$TMP/ferryd.log"
	nsenter --net=/run/netns/left ferryd --socket-dir "$TMP" --hosts "$TMP/hosts" 2>>"$TMP/ferryd.log" &
	ferryd_pid=$!
	await grep -q 'ready$' "$TMP/ferryd.log"
}

ferryd_down() { stop_process "$ferryd_pid"; }

configure() { relax_timeouts 700 && ferry key load "$TMP/key0"; }

begin() {
	nodes_up
	channel c
	lanes_up ${#rails[@]}
	channel d
	watch_b w
	start_load c d
	await_load c d
}

# open_by_name CHANNEL: opens, uses and closes a channel to a name that only ferryd knows.
open_by_name() {
	ulp "listen $1 client=b; connect $1 client=a to=storage timeout_ms=180000"
	channel_wait "$1"
	exchange_messages "$1"
	tally "$1"
	ulp close "$1"
}

# tally CHANNEL: adds the messages and operations that its ends have audited to the totals.
tally() {
	local name

	for name in "$1" "$1.0"; do
		end_read "$name"
		echo "${end[received]} ${end[succeeded]}" >>"$TMP/audited"
	done
}

# Each fault takes a rail and a random number. lib/ha.sh defines the faults that are not here.

loss() { netem "${1/ib/rxe}" loss "$((1 + $2 % 10))%"; }

flap() {
	for _ in 1 2 3; do
		link_down "$1"
		heal
	done
}

disable() {
	local node=a

	(($2 % 2)) || node=b
	await lanes_are 1 "$node" "from=${rail_address[$node $1]}" "to=${rail_address[$(tr ab ba <<<"$node") $1]}"
	lane_field 0 id
	ferry_at "$node" lane disable --force "$REPLY"
	until_healed ferry_at "$node" lane enable "$REPLY"
}

reconnect() { ulp "reconnect c; reconnect d.0"; }

# The admission rules stop admitting the rail.
rules() {
	local -A rule=([rxe0]=--subnet=10.0.0.0/24 [rxe1]=--subnet=10.0.1.0/24 [ib0]=--gid=fe80::/64)

	unset "rule[$1]"
	ferry admit set "${rule[@]}"
	until_healed ferry admit clear
}

key_rotation() {
	ferry key load "$TMP/keys"
	ferry key load "$TMP/key1"
	until_healed ferry key load "$TMP/key0"
}

# Every rail fails except the one that is named.
double_fault() {
	local rail

	for rail in "${rails[@]}"; do
		[ "$rail" = "$1" ] || if (($2 % 2)); then blackhole "$rail"; else link_down "$rail"; fi
	done
}

cut_off() { for rail in "${rails[@]}"; do blackhole "$rail"; done; }

# Every rail fails until a takes b for dead, and then all come back.
partition() {
	local died

	end_read w
	died=${end[died]}
	set_until_healed peer_silence_ms 4000
	cut_off
	ulp_wait w "died=$((died + 1))"
	heal
}

# run_fault FAULT RAIL NUMBER: causes the fault, and heals it. One time in four it does not wait for
# traffic in between, so that some faults are over before the nodes can have noticed them.
run_fault() {
	case $1 in
	delay) delay "$2" $((1 + $3 % 50)) ;;
	unplug) if (($3 % 2)); then unplug "$2" a; else unplug "$2" b; fi ;;
	*) "$@" ;;
	esac
	pause "$(($3 % 3)).$(($3 % 10))"
	(($3 / 30 % 4 == 0)) || await_load c d
	heal
	await_load c d
}

# inject FAULT RAIL NUMBER: the daemons are children of this shell, so they are restarted outside
# `step`.
inject() {
	case $1 in
	sm_restart)
		sm_stop 0
		step run_fault link_down rxe0 "$3"
		sm_start 0
		step await_subnet 0
		step open_by_name "n$3"
		;;
	ferryd_restart)
		kill -KILL "$ferryd_pid"
		wait "$ferryd_pid" 2>/dev/null
		step run_fault reconnect "$2" "$3"
		must ferryd_up
		step open_by_name "n$3"
		;;
	*) step run_fault "$@" ;;
	esac
}

# None of the faults may have cost a message.
audit_round() {
	stop_load c d
	tally c
	tally d
	end_is w joined=1 left=0 restarted=0
}

# Each ending takes a random number, and hits the channel e while it is under load.

under_load() {
	channel e
	start_load e
	await_load e
}

# come_back NODE: starts the node again. The other node has to notice the restart, and new channels
# have to work.
come_back() {
	local survivor=e

	[ "$1" = b ] || survivor=e.0
	node_up "$1"
	ulp listen after client=b
	heal
	ulp connect after client=a "to=${address[b]}" timeout_ms=180000
	ulp_wait "$survivor" disconnected=1
	audit e
	tally e
	[ "$1" = a ] || ulp_wait w restarted=1
	channel f
	exchange_messages f
	tally f
}

node_restart() {
	local node=a

	(($1 % 2)) || node=b
	under_load
	ulp destroy "$node"
	come_back "$node"
}

# b ends while it is cut off, so its Goodbye is lost.
node_crash() {
	under_load
	cut_off
	ulp destroy b
	come_back b
}

# When the ULP is unloaded, it warns of any contract that Ferry has broken.
module_reload() {
	under_load
	rmmod ferry_check rdma_ferry
	modprobe ferry_check
	configure
}

count() { injected[$1]=$((${injected[$1]:-0} + 1)); }

round() {
	local schedule=() n

	failed=''
	step begin
	for ((n = 0; n < faults_per_round; n++)); do
		draw fault_deck "${faults[@]}"
		set -- "$REPLY" "${rails[RANDOM % ${#rails[@]}]}" "$RANDOM"
		[[ -z $failed && ($n = 0 || $SECONDS -lt $deadline) ]] || continue
		schedule+=("$1")
		count "$1"
		inject "$@"
	done
	step audit_round
	draw ending_deck "${endings[@]}"
	set -- "$REPLY" "$RANDOM"
	[ -n "$failed" ] || { schedule+=("$1") && count "$1"; }
	step "$@"
	step ulp reset
	check "round $((++rounds)): ${schedule[*]}" equal "$failed" '' && return

	errors=$((errors + 1))
	heal
	ulp reset
	must configure
}

summary() {
	local kind total=0 messages operations

	for kind in "${faults[@]}" "${endings[@]}"; do
		note "$(printf '  %-16s %d' "$kind" "${injected[$kind]:-0}")"
		total=$((total + ${injected[$kind]:-0}))
	done
	read -r messages operations < <(awk '{ m += $1; o += $2 } END { print m + 0, o + 0 }' "$TMP/audited")
	! kernel_log | kernel_faults >/dev/null || errors=$((errors + 1))
	note "seed $FERRY_SOAK_SEED, $((SECONDS - began)) seconds: $total faults injected," \
		"$messages messages and $operations operations audited, $errors errors"
}

note "seed $FERRY_SOAK_SEED"
must rails_up
for node in a b; do choose_ports "$node" "${rails[@]}"; done
must load_module ferry_check
for n in 0 1; do must ferry key generate "$TMP/key$n"; done
must install -m 600 <(cat "$TMP"/key[01]) "$TMP/keys"
must configure
echo "storage ${rail_address[b ib0]}" >"$TMP/hosts"
: >"$TMP/audited"
must ferryd_up
defer ferryd_down

RANDOM=$FERRY_SOAK_SEED
rounds=0 began=$SECONDS deadline=$((SECONDS + FERRY_SOAK_SECONDS))
while ((SECONDS < deadline)); do round; done
summary
