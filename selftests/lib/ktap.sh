# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# The harness: KTAP results, assertions, waiting and cleaning up. It works on the host and in a
# guest, and needs no other library. Sourcing it starts the KTAP output, and installs the traps that
# end it. Names that start with ktap_ are internal, except where a usage line describes them.
#
# Globals:
#   SELFTESTS       the directory selftests/
#   TMP             a directory of the test's own, which is removed at the end
#   FERRY_SLOWDOWN  the factor by which time limits grow on this kernel; 1 unless the guest sets it
#   output          what the command of the last exits_with, says, refuses or json_has printed

set -u

SELFTESTS=$(cd "${BASH_SOURCE[0]%/*}/.." && pwd)
TMP=$(mktemp -d) || exit
: "${FERRY_SLOWDOWN:=1}"

ktap_results=0 ktap_failures=0 ktap_skips=0 ktap_captures=0
ktap_deferred=() ktap_running=
ktap_dir=$TMP/.ktap
mkdir "$ktap_dir"
mkfifo "$ktap_dir/idle"
# ktap_out is the original standard output, so that results reach the runner even from a command
# whose output is captured. Nothing is ever written to ktap_idle, on which `pause` waits.
exec {ktap_out}>&1 {ktap_idle}<>"$ktap_dir/idle"

#
# Results
#

# note TEXT...: prints a diagnostic of any number of lines.
note() {
	local text=$*

	printf '# %s\n' "${text//$'\n'/$'\n'# }" >&"$ktap_out"
}

# ktap_result ok|"not ok" TITLE: prints one result.
ktap_result() {
	[ "$1" = ok ] || ktap_failures=$((ktap_failures + 1))
	echo "$1 $((++ktap_results)) $2" >&"$ktap_out"
}

# ktap_capture LOG COMMAND...: runs a command whose output the caller sends to LOG. If the shell
# dies in the command, ktap_finish shows LOG.
ktap_capture() {
	local ktap_outer=$ktap_running ktap_code=0

	ktap_running=$1
	"${@:2}" || ktap_code=$?
	ktap_running=$ktap_outer
	return "$ktap_code"
}

# ktap_run COMMAND...: runs the command in this shell, and shows its output only if it fails.
# shellcheck disable=SC2094 # ktap_capture only notes the name of the log.
ktap_run() {
	local ktap_log=$ktap_dir/$BASHPID.$((++ktap_captures)) ktap_status

	ktap_capture "$ktap_log" "$@" >"$ktap_log" 2>&1 && return
	ktap_status=$?
	note "failed with status $ktap_status: $*"
	[ ! -s "$ktap_log" ] || note "$(tail -n 100 "$ktap_log")"
	return "$ktap_status"
}

# ktap_broken REASON: makes the test fail when it ends. This works from a subshell too.
ktap_broken() { echo "$*" >>"$ktap_dir/broken"; }

# Bash calls this function, so a misspelt command fails the test even if its status is ignored.
command_not_found_handle() {
	ktap_broken "$1: command not found"
	echo "$1: command not found" >&2
	return 127
}

# check TITLE COMMAND...: prints one result, which is "ok" if the command succeeds. Returns 1
# otherwise.
check() {
	if [ $# -ge 2 ] && ktap_run "${@:2}"; then
		ktap_result ok "$1"
	else
		ktap_result "not ok" "$1"
		return 1
	fi
}

# must COMMAND...: runs a step of the set-up, and ends the test if the step fails.
must() {
	"$@" && return
	ktap_broken "cannot go on after: $*"
	exit 1
}

# skip TITLE REASON: prints one result that is skipped.
skip() {
	ktap_skips=$((ktap_skips + 1))
	ktap_result ok "$1 # SKIP ${2:?a skip needs a reason}"
}

# given CONDITION REASON CHECKER TITLE COMMAND...: runs the check if the command CONDITION succeeds,
# and otherwise skips it. For what only some of the supported kernels have.
given() { if "$1"; then "${@:3}"; else skip "$4" "$2"; fi; }

# skip_all REASON: skips the whole test.
skip_all() {
	skip "${0##*/}" "$*"
	exit 0
}

# require PROGRAM...: skips the whole test on a machine that lacks one of the programs.
require() {
	local name

	for name; do
		command -v "$name" >/dev/null || skip_all "$name is not installed"
	done
}

# figure KEY NUMBER: prints a benchmark's result, for scripts/bench to collect.
figure() {
	if [[ $# = 2 && $1 =~ ^[A-Za-z0-9_.-]+$ && $2 =~ ^-?([0-9]+\.?[0-9]*|\.[0-9]+)$ ]]; then
		note "figure $1 $2"
	else
		ktap_broken "not a key and a number: figure $*"
	fi
	: >"$ktap_dir/figures"
}

#
# Assertions. Each returns 1 if it does not hold, and most print why.
#

# equal A B: the two strings are equal.
equal() {
	[ $# = 2 ] && [ "$1" = "$2" ] && return
	printf 'these differ:\n' >&2
	printf "  '%s'\n" "$@" >&2
	return 1
}

# matches TEXT REGEX: the text matches the extended regular expression.
matches() {
	[[ $1 =~ $2 ]] && return
	printf "'%s' does not match '%s'\n" "$1" "$2" >&2
	return 1
}

# holds EXPRESSION: the shell's arithmetic expression is true.
holds() { (($1)) || ! echo "not true: $1" >&2; }

# has_line REGEX FILE: a whole line of the file matches.
has_line() { matches $'\n'"$(<"$2")"$'\n' $'\n'"$1"$'\n'; }

# not COMMAND...: the command runs and fails. Unlike `!`, this does not accept a missing command.
not() {
	local ktap_status=0

	"$@" || ktap_status=$?
	case $ktap_status in 0 | 126 | 127) return 1 ;; esac
}

# prints TEXT COMMAND...: the command succeeds and prints exactly the text. Use this instead of
# `equal` under `await`, since it runs the command again at each attempt.
prints() {
	local ktap_text

	ktap_text=$("${@:2}") && equal "$ktap_text" "$1"
}

# exits_with STATUS REGEX COMMAND...: the command has that status, and what it prints on its two
# streams matches.
exits_with() {
	local ktap_status=0

	output=$("${@:3}" 2>&1) || ktap_status=$?
	matches "$output" "$2" && { equal "$ktap_status" "$1" || ! echo "$output" >&2; }
}

# says REGEX COMMAND...: the command succeeds, and its output matches.
says() { exits_with 0 "$@"; }

# refuses REGEX COMMAND...: the command fails with status 1, and its output matches.
refuses() { exits_with 1 "$@"; }

# fails_saying REGEX COMMAND...: the command fails with any status, and its output matches.
fails_saying() {
	local output

	! output=$("${@:2}" 2>&1) && matches "$output" "$1"
}

# json_has FILTER COMMAND...: the command prints JSON for which the jq filter is true.
json_has() { output=$("${@:2}") && echo "$output" && [ -n "$output" ] && jq -e "$1" <<<"$output"; }

# rows COMMAND...: prints each row of a table of `ferry` as "heading cell heading cell ...", with
# the headings in lower case and without the empty cells. Tests match these lines instead of using
# JSON, because jq takes long to start in a guest.
rows() {
	local table headings=() cells i line

	table=$("$@") || return
	while read -ra cells; do
		if ((${#headings[@]} == 0)); then
			headings=("${cells[@],,}")
			continue
		fi
		line=''
		for i in "${!cells[@]}"; do
			[ "${cells[i]}" = - ] || line+=" ${headings[i]} ${cells[i]}"
		done
		echo "${line# }"
	done <<<"$table"
}

#
# Waiting
#

# pause SECONDS: sleeps without starting a process.
pause() { read -r -t "$1" -u "$ktap_idle" _ || :; }

# await COMMAND...: repeats the command until it succeeds, and prints its last output. Fails after
# AWAIT_SECONDS (60) times FERRY_SLOWDOWN.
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

# process_ended PID: the process is gone or is a zombie.
process_ended() {
	local stat

	! read -r stat 2>/dev/null <"/proc/$1/stat" || [[ ${stat##*) } = Z* ]]
}

# stop_process PID: sends SIGTERM to a child, and SIGKILL if the child does not end, and reaps it.
stop_process() {
	kill -TERM "$1" 2>/dev/null && kill -CONT "$1" 2>/dev/null
	AWAIT_SECONDS=10 await process_ended "$1" || kill -KILL "$1"
	wait "$1" 2>/dev/null
	return 0
}

#
# Cleaning up
#

# defer COMMAND...: runs the command when the test or the enclosing `scoped` ends. Deferred commands
# run in reverse order.
defer() { ktap_deferred+=("${*@Q}"); }

# Runs deferred commands until only $1 of them are left.
ktap_unwind() {
	local ktap_command

	while [ ${#ktap_deferred[@]} -gt "$1" ]; do
		ktap_command=${ktap_deferred[-1]}
		unset 'ktap_deferred[-1]'
		eval "$ktap_command"
	done
}

# scoped COMMAND...: runs the command, and then whatever the command has deferred.
scoped() {
	local ktap_depth=${#ktap_deferred[@]} ktap_status=0

	"$@" || ktap_status=$?
	ktap_unwind "$ktap_depth"
	return "$ktap_status"
}

# section COMMAND...: the same for a command that runs scenarios, in which `set -e` has to work.
section() {
	local ktap_depth=${#ktap_deferred[@]}

	"$@"
	ktap_unwind "$ktap_depth"
}

# Cleans up, adds a failure if the test ended abnormally, and prints the KTAP plan.
ktap_finish() {
	local status=$?

	# A child that gets a signal just after its fork still has this trap, and must not run it.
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
	# kselftest takes status 4 for a skip.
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
