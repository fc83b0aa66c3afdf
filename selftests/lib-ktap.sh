# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# KTAP results, deadlines and cleaning up, for tests on a host or in a guest.
# Documentation/testing.rst describes the functions.

set -u

SELFTESTS=$(cd "${BASH_SOURCE[0]%/*}" && pwd)
TMP=$(mktemp -d) || exit
# How much longer than usual this kernel may take.
: "${FERRY_SLOWDOWN:=1}"

ktap_results=0 ktap_failures=0 ktap_skips=0 ktap_captures=0
ktap_deferred=() ktap_running=
ktap_dir=$TMP/.ktap
mkdir "$ktap_dir"
mkfifo "$ktap_dir/idle"
# Results reach the reader even from a command whose output is captured.
exec {ktap_out}>&1 {ktap_idle}<>"$ktap_dir/idle"

# note TEXT...: a diagnostic, of any number of lines.
note() {
	local text=$*

	printf '# %s\n' "${text//$'\n'/$'\n'# }" >&"$ktap_out"
}

# ktap_result ok|"not ok" TITLE
ktap_result() {
	[ "$1" = ok ] || ktap_failures=$((ktap_failures + 1))
	echo "$1 $((++ktap_results)) $2" >&"$ktap_out"
}

# ktap_capture LOG COMMAND...: if the shell dies in the command, the test's end shows the log.
ktap_capture() {
	local ktap_outer=$ktap_running ktap_code=0

	ktap_running=$1
	"${@:2}" || ktap_code=$?
	ktap_running=$ktap_outer
	return "$ktap_code"
}

# Runs a command in this shell, and shows its output only if it fails.
# shellcheck disable=SC2094 # ktap_capture only notes the name of the log.
ktap_run() {
	local ktap_log=$ktap_dir/$BASHPID.$((++ktap_captures)) ktap_status

	ktap_capture "$ktap_log" "$@" >"$ktap_log" 2>&1 && return
	ktap_status=$?
	note "failed with status $ktap_status: $*"
	[ ! -s "$ktap_log" ] || note "$(tail -n 100 "$ktap_log")"
	return "$ktap_status"
}

# ktap_broken REASON: fails the test at its end. This works from a subshell too.
ktap_broken() { echo "$*" >>"$ktap_dir/broken"; }

command_not_found_handle() {
	ktap_broken "$1: command not found"
	echo "$1: command not found" >&2
	return 127
}

# check TITLE COMMAND...: one result. Returns 1 if it is a failure.
check() {
	if [ $# -ge 2 ] && ktap_run "${@:2}"; then
		ktap_result ok "$1"
	else
		ktap_result "not ok" "$1"
		return 1
	fi
}

# must COMMAND...: a step without which the test cannot go on.
must() {
	"$@" && return
	ktap_broken "cannot go on after: $*"
	exit 1
}

# skip TITLE REASON
skip() {
	ktap_skips=$((ktap_skips + 1))
	ktap_result ok "$1 # SKIP ${2:?a skip needs a reason}"
}

# skip_all REASON
skip_all() {
	skip "${0##*/}" "$*"
	exit 0
}

# require COMMAND...: skips the test on a machine that lacks one of them.
require() {
	local name

	for name; do
		command -v "$name" >/dev/null || skip_all "$name is not installed"
	done
}

equal() {
	[ $# = 2 ] && [ "$1" = "$2" ] && return
	printf 'these differ:\n' >&2
	printf "  '%s'\n" "$@" >&2
	return 1
}

# matches TEXT EXTENDED-REGEX
matches() {
	[[ $1 =~ $2 ]] && return
	printf "'%s' does not match '%s'\n" "$1" "$2" >&2
	return 1
}

# prints TEXT COMMAND...: unlike `equal`, `await` can ask this again and again.
prints() {
	local ktap_text

	ktap_text=$("${@:2}") && equal "$ktap_text" "$1"
}

# not COMMAND...: a command that could not be run has not failed as it should.
not() {
	local ktap_status=0

	"$@" || ktap_status=$?
	case $ktap_status in 0 | 126 | 127) return 1 ;; esac
}

# pause SECONDS: as sleep, without the cost of a process.
pause() { read -r -t "$1" -u "$ktap_idle" _ || :; }

# await COMMAND...: repeats it until it succeeds, for at most AWAIT_SECONDS.
# shellcheck disable=SC2094 # ktap_capture only notes the name of the log.
await() {
	local ktap_limit=$((${AWAIT_SECONDS:-60} * FERRY_SLOWDOWN)) ktap_began=$SECONDS
	local ktap_log=$ktap_dir/$BASHPID.$((++ktap_captures)) ktap_pauses=(.02 .05 .1 .1 .2 .2 .4)

	until ktap_capture "$ktap_log.err" "$@" >"$ktap_log.out" 2>"$ktap_log.err"; do
		if [ $? = 127 ] || ((SECONDS - ktap_began > ktap_limit)); then
			echo "gave up after $((SECONDS - ktap_began)) seconds: $*" >&2
			cat "$ktap_log.out" "$ktap_log.err" >&2
			return 1
		fi
		pause "${ktap_pauses[0]:-.5}"
		ktap_pauses=("${ktap_pauses[@]:1}")
	done
	[ ! -s "$ktap_log.out" ] || printf '%s\n' "$(<"$ktap_log.out")"
}

# defer COMMAND...: runs it when the test ends, the latest first.
defer() { ktap_deferred+=("${*@Q}"); }

# ktap_unwind DEPTH
ktap_unwind() {
	local ktap_command

	while [ ${#ktap_deferred[@]} -gt "$1" ]; do
		ktap_command=${ktap_deferred[-1]}
		unset 'ktap_deferred[-1]'
		eval "$ktap_command"
	done
}

# scoped COMMAND...: runs what the command defers as soon as it returns.
scoped() {
	local ktap_depth=${#ktap_deferred[@]} ktap_status=0

	"$@" || ktap_status=$?
	ktap_unwind "$ktap_depth"
	return "$ktap_status"
}

process_ended() {
	local stat

	! read -r stat 2>/dev/null <"/proc/$1/stat" || [[ ${stat##*) } = Z* ]]
}

# stop_process PID: asks a child to end, and insists if it does not.
stop_process() {
	kill -TERM "$1" 2>/dev/null && kill -CONT "$1" 2>/dev/null
	AWAIT_SECONDS=10 await process_ended "$1" || kill -KILL "$1"
	wait "$1" 2>/dev/null
	return 0
}

# figure KEY VALUE: a benchmark's result.
figure() {
	if [[ $# = 2 && $1 =~ ^[A-Za-z0-9_.-]+$ && $2 =~ ^-?([0-9]+\.?[0-9]*|\.[0-9]+)$ ]]; then
		note "figure $1 $2"
	else
		ktap_broken "not a key and a number: figure $*"
	fi
	: >"$ktap_dir/figures"
}

ktap_finish() {
	local status=$?

	# A child that is signalled just after its fork still has the trap.
	[ "$BASHPID" = $$ ] || return
	trap - EXIT
	[ ! -s "$ktap_running" ] || note "$(tail -n 100 "$ktap_running")"
	ktap_unwind 0
	if [ -e "$ktap_dir/broken" ]; then
		note "$(<"$ktap_dir/broken")"
		ktap_result "not ok" "the test broke down"
	elif [ "$status" != 0 ] && [ "$ktap_failures" = 0 ]; then
		ktap_result "not ok" "the test ended with status $status"
	elif [ "$ktap_results" = 0 ] && [ -e "$ktap_dir/figures" ]; then
		ktap_result ok "${0##*/}"
	elif [ "$ktap_results" = 0 ]; then
		ktap_result "not ok" "the test checked nothing"
	fi
	echo "1..$ktap_results" >&"$ktap_out"
	rm -rf "$TMP"
	[ "$ktap_failures" = 0 ] || exit 1
	# The status by which kselftest knows a skip.
	[ "$ktap_skips" != "$ktap_results" ] || exit 4
	exit 0
}

ktap_interrupted() {
	[ "$BASHPID" != $$ ] || ktap_broken "interrupted in: ${FUNCNAME[*]:1}"
	exit 143
}

trap ktap_finish EXIT
trap ktap_interrupted INT TERM
echo "KTAP version 1"
