# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Drives the checking ULP on any wire. Source this after selftests/lib.sh.
# Documentation/checking-ulp.rst describes the ULP and these functions.

# shellcheck source=selftests/lib-net.sh
. "$SELFTESTS/lib-net.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"

ulp_dir=/sys/kernel/debug/ferry_check

# Names that stand for the value of a counter: errnos and outcomes.
declare -A ulp_constants=(
	[EPERM]=1 [ENOENT]=2 [ESRCH]=3 [EIO]=5 [ENOMEM]=12 [EACCES]=13 [EEXIST]=17 [ENODEV]=19
	[EINVAL]=22 [EMFILE]=24 [ENOSPC]=28 [EPIPE]=32 [ERANGE]=34 [ETIME]=62 [ENONET]=64
	[EPROTO]=71 [EBADMSG]=74 [EOVERFLOW]=75 [EILSEQ]=84 [EUSERS]=87 [EMSGSIZE]=90
	[EPROTONOSUPPORT]=93 [EADDRINUSE]=98 [EADDRNOTAVAIL]=99 [ENETDOWN]=100 [ENETUNREACH]=101
	[ECONNABORTED]=103 [ECONNRESET]=104 [ENOTCONN]=107 [ESHUTDOWN]=108 [ETIMEDOUT]=110
	[ECONNREFUSED]=111 [EHOSTUNREACH]=113 [ECANCELED]=125 [ENOKEY]=126 [EKEYREJECTED]=129
	[DELIVERED]=0 [NOT_DELIVERED]=1 [UNKNOWN]=2
)

# The counters of the end that was read last.
declare -A end=()
# By node: its address, device, namespace and a descriptor of that.
declare -A address=() device=() netns=() netns_fd=()
# By node that has several ports: all of their addresses, with commas.
declare -A addresses=()
wires=()

# ulp COMMAND...: one command, or several with semicolons between them.
ulp() { echo "$*" >"$ulp_dir/control" || ! echo "in: $*" >&2; }

# ulp_fails ERRNO COMMAND...
ulp_fails() {
	local errno

	echo "${*:2}" 2>/dev/null >"$ulp_dir/control" || :
	read -r errno <"$ulp_dir/control"
	[ "$errno" = "${ulp_constants[$1]}" ] || ! echo "errno $errno, not $1: ${*:2}" >&2
}

# ulp_wait END [COUNTER=LEAST...]: until the end exists and has got that far.
ulp_wait() { ulp wait "$1" "seconds=$((${AWAIT_SECONDS:-60} * FERRY_SLOWDOWN))" "${@:2}"; }

# end_fetch END: sets REPLY to the line of its counters.
end_fetch() { ulp wait "$1" seconds=0 && read -r <"$ulp_dir/ends/$1"; }

# end_read END: fills the array `end`.
end_read() {
	local pair REPLY

	end_fetch "$1" || return
	for pair in $REPLY; do end[${pair%%=*}]=${pair#*=}; done
}

# end_is END COUNTER=VALUE...
end_is() {
	local pair value

	end_read "$1" || return
	for pair in "${@:2}"; do
		value=${pair#*=}
		[ "${end[${pair%%=*}]}" = "${ulp_constants[$value]:-$value}" ] ||
			! echo "$1 has ${pair%%=*}=${end[${pair%%=*}]}, not $value" >&2 || return
	done
}

# holds EXPRESSION: of the shell's arithmetic.
holds() { (($1)) || ! echo "not true: $1" >&2; }

# Prints the counters that are not 0, of the first ends.
ends_show() {
	local file

	for file in "$ulp_dir"/ends/*; do
		[ ! -e "$file" ] || echo "${file##*/}: $(<"$file")"
	done | sed -E 's/ [a-z_]+=0\b//g; 24q'
}

# end_run END ARGUMENT...: starts a job, and waits for all of it to complete.
end_run() { ulp start "$@" && ulp_wait "$1" idle=1; }

# end_advances END [COUNT]: that many more messages arrive there.
end_advances() { end_read "$1" && ulp_wait "$1" "received=$((end[received] + ${2:-20}))"; }

# end_fails END ERRNO: its channel is disconnected with that error.
end_fails() { ulp_wait "$1" disconnected=1 && end_is "$1" "error=$2"; }

# audit_one_way SENDER RECEIVER
audit_one_way() {
	local received skipped digest

	end_is "$2" violations=0 || return
	received=${end[received]} skipped=${end[skipped]} digest=${end[received_digest]}
	end_read "$1" &&
		holds "${end[accepted]} == ${end[delivered]} + ${end[not_delivered]} + ${end[unknown]}" &&
		holds "${end[delivered]} <= $received && $received <= ${end[delivered]} + ${end[unknown]}" &&
		holds "$skipped <= ${end[timed_out]} + ${end[cancelled]}" &&
		equal "${end[cancels]}" "${end[cancelled]}" || return
	# The sender knows which messages arrived, unless the end of the channel cut some off.
	((end[unknown] || end[not_delivered] > end[timed_out] + end[cancelled])) ||
		equal "${end[sent_digest]}" "$digest"
}

# audit CHANNEL [OTHER-END]: once both ends are idle, what each was told of its
# messages agrees with what the other took.
audit() {
	local other=${2:-$1.0}

	ulp_wait "$1" idle=1 && ulp_wait "$other" idle=1 &&
		audit_one_way "$1" "$other" && audit_one_way "$other" "$1"
}

# audit_whole CHANNEL [OTHER-END]: and there was traffic, none of which failed.
audit_whole() {
	local other=${2:-$1.0} whole=(disconnected=0 refusal=0 failed=0 not_delivered=0 unknown=0)
	local answers replies started

	audit "$@" && end_is "$other" "${whole[@]}" || return
	answers=${end[answer_bytes]} replies=${end[reply_bytes]} started=${end[started]}
	end_is "$1" "${whole[@]}" "reply_bytes=$answers" "answer_bytes=$replies" &&
		holds "${end[started]} + $started > 0"
}

# wire_use rxe|siw|softib: `a` and `b` name that wire's two nodes and their clients.
wire_use() { wire=$1 a=$1-a b=$1-b; }

# wire_end NODE ADDRESS DEVICE [NETNS]
# shellcheck disable=SC2034 # The tests use the arrays.
wire_end() {
	local fd

	address[$1]=$2 device[$1]=$3 netns[$1]=${4:-}
	[ $# = 4 ] || return 0
	exec {fd}<"/run/netns/$4" || return
	netns_fd[$1]=$fd
	defer wire_close_fd "$fd"
}

wire_close_fd() { local fd=$1 && exec {fd}<&-; }

# wire_up rxe|siw|softib [SM-OPTION...]: makes the wire and uses it.
wire_up() {
	wire_use "$1"
	wires+=("$1")
	case $1 in
	rxe)
		rxe_pair && rxe_netem 0 &&
			wire_end "$a" 10.0.0.1 rxe_l0 left && wire_end "$b" 10.0.0.2 rxe_r0 right
		;;
	siw) siw_link 0 && wire_end "$a" 10.1.0.1 siw_a0 && wire_end "$b" 10.1.0.2 siw_b0 ;;
	softib)
		softib_up 3 "${@:2}" && wire_end "$a" "$(softib_gid 1)" softib1 &&
			wire_end "$b" "$(softib_gid 2)" softib2
		;;
	esac
}

# wire_cut: from now on nothing reaches b, and nobody is told.
wire_cut() {
	: >"$TMP/cut.$wire"
	case $wire in
	softib) softib_set 2 blackhole 1 ;;
	siw) tc qdisc add dev lo root netem loss 100% ;;
	rxe) netem_set left veth_l0 loss 100% ;;
	esac
}

wire_heal() {
	[ -e "$TMP/cut.$wire" ] || return 0
	rm "$TMP/cut.$wire"
	case $wire in
	softib) softib_set 2 blackhole 0 ;;
	siw) tc qdisc delete dev lo root ;;
	rxe) netem_set left veth_l0 ;;
	esac
}

# node_up NODE: starts it, with a client of the same name.
node_up() {
	local addrs=${addresses[$1]:-${address[$1]}}

	ulp "node $1 addrs=$addrs ${netns_fd[$1]:+netns=${netns_fd[$1]}}; client $1 node=$1"
}

nodes_up() { node_up "$a" && node_up "$b"; }

# channel NAME [ARGUMENT...]: opens a channel from a to b, whose ends are NAME
# and NAME.0. Both get the arguments.
channel() {
	ulp "listen $1 client=$b ${*:2}; connect $1 client=$a to=${address[$b]} ${*:2}" &&
		channel_wait "$1"
}

channel_wait() { ulp_wait "$1" connected=1 && ulp_wait "$1.0" connected=1; }

# Prints how many ends of lanes there have been.
lanes_started() { ferry stats | awk '$1 == "lanes_started" { print $2 }'; }

# Prints how many reliable queue pairs there are: two for each queue of each lane.
queue_pairs() { rdma resource show qp | awk '/ type RC / { n++ } END { print n + 0 }'; }

# The nodes have one lane, to which busy channels may have added queues, and no other queue pair.
has_one_lane() {
	in_netns "${netns[$a]}" ferry -H lane list --state up --node "$a" | prints 1 wc -l &&
		prints "$(ferry stats | awk '$1 == "queues" { print $2 }')" queue_pairs
}

# by_speed FULL BRIEF: sets REPLY to the second on a slow kernel, or if the test has set `brief`.
by_speed() { if [[ $FERRY_SLOWDOWN != 1 || -n ${brief:-} ]]; then REPLY=$2; else REPLY=$1; fi; }

# device_present NODE 0|1
device_present() {
	local name=${device[$1]}

	case $wire$2 in
	softib?) softib_present "${name#softib}" "$2" ;;
	*0) remove_rdma "${netns[$1]}" "$name" ;;
	*1) in_netns "${netns[$1]}" rdma link add "$name" type "$wire" netdev "veth_${name#*_}" ;;
	esac
	[ "$2" = 0 ] || await rdma_active "$name"
}

# with_setting NAME VALUE COMMAND...: `scoped` would make a scenario go on after a failure.
with_setting() {
	local before

	before=$(ferry get "$1")
	must ferry set "$1" "$2"
	"${@:3}"
	must ferry set "$1" "$before"
}

# scenario TITLE FUNCTION [ARGUMENT...]: one result. The function runs in a
# subshell, and fails with its first command that does. Then the ULP is reset,
# which has to find no broken promise. FERRY_SCENARIOS selects functions by a
# regular expression.
scenario() {
	[[ $2 =~ ${FERRY_SCENARIOS:-} ]] || return 0
	# The shell ignores `set -e` in all that a condition calls, such as the left of `||`.
	(set -e; false; true)
	# shellcheck disable=SC2181
	(($?)) || ktap_broken "this scenario could not stop at a failure: $1"
	(
		set -eE
		trap 'echo "${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND"' ERR
		"${@:2}"
	) >"$TMP/scenario" 2>&1
	check "$1" scenario_end $?
}

scenario_end() {
	local status=$1 wire

	if [ "$status" != 0 ]; then
		cat "$TMP/scenario"
		ends_show
	fi
	for wire in "${wires[@]}"; do wire_heal; done
	! module_loaded ferry_check || ulp reset || status=1
	[ "$status" = 0 ] || ! kernel_log | tail -n 6
}

# between_nodes TITLE FUNCTION [ARGUMENT...]: a scenario that starts with a and b running.
between_nodes() {
	[[ $2 =~ ${FERRY_SCENARIOS:-} ]] || return 0
	FERRY_SCENARIOS='' scenario "$1" with_nodes "${@:2}"
}

with_nodes() {
	nodes_up
	"$@"
}

# The rest are steps of a scenario, and rely on it to stop at a failure.

# converse CHANNEL: a little of everything, both ways.
converse() {
	ulp "start $1 kind=mixed len=8-23 bulk=0,5000; start $1.0 kind=mixed len=8-23 reply_room=5000"
	audit_whole "$1"
}

# busy CHANNEL: starts endless traffic of every kind, both ways.
busy() {
	local name other=$1.0

	for name in "$1" "$1.0"; do
		ulp export "$other" size=20000
		end_read "$other"
		ulp start "$name" kind=mixed len=8-1000 bulk=0,20000,0 reply_room=0,9000 count=0
		ulp start "$name" from=irqs_off kind=write "key=${end[key]}" bulk=20000 count=0 parallel=1 signal=1
		other=$1
	done
}

# watch_b NAME [ARGUMENT...]: a watches b, until it has joined.
watch_b() {
	ulp watch "$1" "client=$a" "to=${address[$b]}" "${@:2}"
	ulp_wait "$1" joined=1
}

# connect_fails ERRNO NAME [ARGUMENT...]
connect_fails() {
	ulp connect "$2" "client=$a" "to=${address[$b]}" "${@:3}"
	end_fails "$2" "$1"
	end_is "$2" connected=0
}

# region END [ARGUMENT...]: exports one, and sets `key`.
region() {
	ulp export "$@"
	end_read "$1"
	key=${end[key]}
}
