# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Commands to the checking ULP, ferry_check, and the scenarios that are made of them.
# Documentation/checking-ulp.rst describes the commands and the counters. An END is one end of a
# channel, or a watch. The channel NAME has the end NAME at its client and NAME.0 at its service.
# Tests get this file through msg.sh, whose transport_heal_all it needs.
#
# Globals:
#   ulp_dir        the ULP's directory in debugfs
#   ulp_constants  the numbers of errnos and outcomes, by name
#   end            by name, the counters of the end that was read last

ulp_dir=/sys/kernel/debug/ferry_check
declare -A end=() ulp_constants=(
	[EPERM]=1 [ENOENT]=2 [ESRCH]=3 [EIO]=5 [ENOMEM]=12 [EACCES]=13 [EEXIST]=17 [ENODEV]=19
	[EINVAL]=22 [EMFILE]=24 [ENOSPC]=28 [EPIPE]=32 [ERANGE]=34 [ETIME]=62 [ENONET]=64
	[EPROTO]=71 [EBADMSG]=74 [EOVERFLOW]=75 [EILSEQ]=84 [EUSERS]=87 [EMSGSIZE]=90
	[EPROTONOSUPPORT]=93 [EOPNOTSUPP]=95 [EADDRINUSE]=98 [EADDRNOTAVAIL]=99 [ENETDOWN]=100
	[ENETUNREACH]=101 [ECONNABORTED]=103 [ECONNRESET]=104 [ENOTCONN]=107 [ESHUTDOWN]=108
	[ETIMEDOUT]=110 [ECONNREFUSED]=111 [EHOSTUNREACH]=113 [ECANCELED]=125 [ENOKEY]=126
	[EKEYREJECTED]=129 [DELIVERED]=0 [NOT_DELIVERED]=1 [UNKNOWN]=2
)

#
# Commands and counters
#

# ulp COMMAND...: runs one command, or several with semicolons between them.
ulp() { echo "$*" >"$ulp_dir/control" || ! echo "in: $*" >&2; }

# ulp_fails ERRNO COMMAND...: the command fails with that errno.
ulp_fails() {
	local errno

	echo "${*:2}" 2>/dev/null >"$ulp_dir/control" || :
	read -r errno <"$ulp_dir/control"
	[ "$errno" = "${ulp_constants[$1]}" ] || ! echo "errno $errno, not $1: ${*:2}" >&2
}

# ulp_wait END [COUNTER=LEAST...]: waits until the end exists and its counters reach those values.
ulp_wait() { ulp wait "$1" "seconds=$((${AWAIT_SECONDS:-60} * FERRY_SLOWDOWN))" "${@:2}"; }

# end_fetch END: sets REPLY to the line that holds the end's counters.
end_fetch() { ulp wait "$1" seconds=0 && read -r <"$ulp_dir/ends/$1"; }

# end_read END: fills the array `end`.
end_read() {
	local pair REPLY

	end_fetch "$1" || return
	for pair in $REPLY; do end[${pair%%=*}]=${pair#*=}; done
}

# end_is END COUNTER=VALUE...: fills `end`, and compares. A value may be a name in ulp_constants.
end_is() {
	local pair value

	end_read "$1" || return
	for pair in "${@:2}"; do
		value=${pair#*=}
		[ "${end[${pair%%=*}]}" = "${ulp_constants[$value]:-$value}" ] ||
			! echo "$1 has ${pair%%=*}=${end[${pair%%=*}]}, not $value" >&2 || return
	done
}

# ends_show: prints the counters that are not 0, for the first 24 ends.
ends_show() {
	local file

	for file in "$ulp_dir"/ends/*; do
		[ ! -e "$file" ] || echo "${file##*/}: $(<"$file")"
	done | sed -E 's/ [a-z_]+=0\b//g; 24q'
}

# end_run END ARGUMENT...: starts a job of traffic at the end, and waits until the end is idle.
end_run() { ulp start "$@" && ulp_wait "$1" idle=1; }

# end_advances END [COUNT]: waits until COUNT (20) more messages have arrived at the end.
end_advances() { end_read "$1" && ulp_wait "$1" "received=$((end[received] + ${2:-20}))"; }

# end_fails END ERRNO: waits until the end is disconnected, which has to be with that error.
end_fails() { ulp_wait "$1" disconnected=1 && end_is "$1" "error=$2"; }

# Audits the messages that the end $1 has sent to the end $2.
audit_one_way() {
	local received skipped digest

	end_is "$2" violations=0 || return
	received=${end[received]} skipped=${end[skipped]} digest=${end[received_digest]}
	end_read "$1" &&
		holds "${end[accepted]} == ${end[delivered]} + ${end[not_delivered]} + ${end[unknown]}" &&
		holds "${end[delivered]} <= $received && $received <= ${end[delivered]} + ${end[unknown]}" &&
		holds "$skipped <= ${end[timed_out]} + ${end[cancelled]}" &&
		equal "${end[cancels]}" "${end[cancelled]}" || return
	# The digests can be compared only if the sender knows which messages arrived. It may not
	# know that if the channel was disconnected while messages were in flight.
	((end[unknown] || end[not_delivered] > end[timed_out] + end[cancelled])) ||
		equal "${end[sent_digest]}" "$digest"
}

# audit CHANNEL [OTHER-END]: waits until both ends are idle. Then the outcomes that Ferry has
# reported to each sender have to agree with what the other end has received.
audit() {
	local other=${2:-$1.0}

	ulp_wait "$1" idle=1 && ulp_wait "$other" idle=1 &&
		audit_one_way "$1" "$other" && audit_one_way "$other" "$1"
}

# audit_whole CHANNEL [OTHER-END]: as `audit`, and also there was some traffic, and none of it
# failed.
audit_whole() {
	local other=${2:-$1.0} whole=(disconnected=0 refusal=0 failed=0 not_delivered=0 unknown=0)
	local answers replies started

	audit "$@" && end_is "$other" "${whole[@]}" || return
	answers=${end[answer_bytes]} replies=${end[reply_bytes]} started=${end[started]}
	end_is "$1" "${whole[@]}" "reply_bytes=$answers" "answer_bytes=$replies" &&
		holds "${end[started]} + $started > 0"
}

#
# Scenarios
#

# until_healed COMMAND...: records a command that undoes a fault, for `heal` to run. Unlike `defer`,
# this works in a scenario's subshell, because the commands are kept in a file.
until_healed() { echo "${*@Q}" >>"$TMP/faults"; }

# heal: runs the recorded commands in reverse order, and fails if any of them fails.
heal() {
	local commands status=0

	[ -s "$TMP/faults" ] || return 0
	mapfile -t commands <"$TMP/faults"
	: >"$TMP/faults"
	while ((${#commands[@]})); do
		eval "${commands[-1]}" || status=1
		unset 'commands[-1]'
	done
	return "$status"
}

# with_setting NAME VALUE COMMAND...: runs the command, usually a scenario, with a setting changed.
# `scoped` cannot be used for this, because it calls its command as a condition, which disables
# `set -e`.
with_setting() {
	local before

	before=$(ferry get "$1")
	must ferry set "$1" "$2"
	"${@:3}"
	must ferry set "$1" "$before"
}

# scenario TITLE FUNCTION [ARGUMENT...]: prints one result. The function runs in a subshell under
# `set -e`, so its first failing command fails it. Afterwards the ULP is reset, which fails the
# scenario if the ULP has seen Ferry break a contract, and then the faults are healed. If
# FERRY_SCENARIOS is set, only functions whose names match that regular expression run.
scenario() {
	[[ $2 =~ ${FERRY_SCENARIOS:-} ]] || return 0
	# Bash ignores `set -e` in everything that a condition calls, such as the left side of `||`.
	# A scenario that is called in such a place would pass wrongly, so detect that.
	(set -e; false; true)
	# shellcheck disable=SC2181
	(($?)) || ktap_broken "this scenario could not stop at a failure: $1"
	(
		set -eE
		trap 'echo "${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND"' ERR
		"${@:2}"
	) >"$TMP/scenario" 2>&1
	check "$1" scenario_end $?
	must heal
}

# Takes the status of the scenario's function, cleans up, and returns the scenario's result.
scenario_end() {
	local status=$1

	if [ "$status" != 0 ]; then
		cat "$TMP/scenario"
		ends_show
	fi
	transport_heal_all
	! module_loaded ferry_check || ulp reset || status=1
	[ "$status" = 0 ] || ! kernel_log | tail -n 6
}
