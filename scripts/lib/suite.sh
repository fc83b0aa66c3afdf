# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Runs tests in shared boots, for scripts/test and scripts/bench.
#
# $results holds a directory for each batch: the tests that need one kind of
# machine. A batch holds .options, with a line for each argument that scripts/vm
# needs for it, and .queue, which lists its jobs with the longest first. A job is
# a directory for one test, with these files:
#
#   plan     the test, and on a second line its time limit
#   claim/   made by whoever takes the job, so that several guests can share
#   log      what the test printed
#   verdict  its exit status, its seconds, and any fault that it did not see
#   tally    its numbers of passed, failed and skipped checks

shopt -s nullglob
trap 'stop_children; exit 130' INT TERM
build=1 verbose='' vm_options=() parallel_default=off

# open_results DIR: locks and empties the directory, and sets `results`.
open_results() {
	mkdir -p "${1%/*}"
	exec {results_lock}>"$1.lock"
	flock -n "$results_lock" || die "another run is using $1"
	[[ -e $1/.results || -z $(ls -A "$1" 2>/dev/null) ]] || die "$1 holds other files"
	empty_dir "$1"
	results=$(realpath "$1")
	touch "$results/.results"
}

# find_tests FILE|DIR...: prints the tests. Directories called lib or scenarios, and files called
# lib.sh, hold code that tests source.
find_tests() {
	local path
	for path; do
		[ -e "$path" ] || die "$path: no such test"
		if [ -d "$path" ]; then
			find "$(realpath "$path")" \( -name lib -o -name scenarios \) -prune -o \
				-name '*.sh' ! -name lib.sh -print | sort
		else
			realpath "$path"
		fi
	done
}

# header TEST KEY DEFAULT: prints the value of "# KEY: VALUE" in the comment at the top of a test.
header() {
	local value
	value=$(sed -nE "/^#/!q; s/^# $2: *//p" "$1")
	echo "${value:-$3}"
}

# add_job BATCH TEST: queues the test. If it needs options for its guest, it goes into a special
# batch, BATCH-DIGEST, with the other tests that need the same options.
add_job() {
	local name=${2#"$top"/} job limit parameters memory cpus options=()
	parameters=$(header "$2" append '')
	[ -z "$parameters" ] || options+=(--append "$parameters")
	memory=$(header "$2" memory '')
	[ -z "$memory" ] || options+=(--memory "$memory")
	cpus=$(header "$2" cpus '')
	[ -z "$cpus" ] || options+=(--cpus "$cpus")
	if [ "$(header "$2" counted off)" = on ]; then
		options+=(--count-instructions)
	elif [ "$(header "$2" parallel "$parallel_default")" = on ]; then
		options+=(--parallel)
	fi
	if ((${#options[@]})); then
		[[ $1 != *host ]] || die "$2 runs on the host, so it cannot have ${options[*]}"
		set -- "$1-$(digest <<<"${options[*]}" | cut -c 1-6)" "$2"
		mkdir -p "$results/$1"
		printf '%s\n' "${options[@]}" >"$results/$1/.options"
	fi
	name=${name#selftests/} name=${name#/}
	job=$results/$1/${name//\//-} job=${job%.sh}
	[ -x "$2" ] || die "$2 is not executable"
	limit=$(header "$2" timeout 300)
	[[ $limit = +([0-9]) ]] || die "$2: the timeout is not a number"
	mkdir -p "$job"
	: >"$job/log"
	printf '%s\n' "$2" "$limit" >"$job/plan"
	echo "$limit ${job##*/}" >>"$results/$1/.queue"
	sort -k 1,1nr -k 2 -o "$results/$1/.queue"{,}
}

# Prints "PASSED FAILED SKIPPED PLAN" for a log in KTAP, or from cargo test.
count_results() {
	awk '/^ok [0-9]+ .*# SKIP/ || /^test .* \.\.\. ignored/ { skipped++; next }
	     /^ok [0-9]+/ || /^test .* \.\.\. ok$/ { passed++ }
	     /^not ok [0-9]+/ || /^test .* \.\.\. FAILED$/ { failed++ }
	     /^1\.\.[0-9]+$/ { plan = substr($0, 4) }
	     /^test result: / { plan += $4 + $6 + $8 }
	     END { print passed + 0, failed + 0, skipped + 0, plan + 0 }' "$1"
}

# report JOB: decides whether a finished job has passed, writes its tally, and prints the result.
report() {
	local job=$1 status seconds fault passed failed skipped plan word=ok text guest
	read -r status seconds fault <"$job/verdict"
	read -r passed failed skipped plan < <(count_results "$job/log")
	if [ -n "$fault" ]; then
		:
	elif ((plan == 0 || plan != passed + failed + skipped)); then
		fault="it gave no complete verdict (status $status)"
	elif ((failed == 0 && status != 0 && !(status == 4 && skipped > 0))); then
		fault="it ended with status $status"
	elif [[ -n ${CI:-} && $skipped != 0 ]]; then
		fault="no test may skip in CI"
	fi
	[ -z "$fault" ] || failed=$((failed + 1))
	((passed > 0)) || word=skip
	((failed == 0)) || word=FAIL
	echo "$passed $failed $skipped" >"$job/tally"
	text=$(
		printf '%-4s  %-44s %3d checks %4d s\n' "$word" "${job#"$results"/}" \
			$((passed + failed + skipped)) "$seconds"
		{
			if [ -n "$verbose" ]; then
				cat "$job/log"
			elif ((failed > 0)); then
				grep -avE '^(ok [0-9]+ [^#]*$|test .* ok$)' "$job/log" | tail -n 150
			else
				grep -aE '# SKIP|\.\.\. ignored' "$job/log"
			fi || :
			[ -z "$fault" ] || echo "failed, because $fault"
			[[ -z $fault || ! -e $job/details ]] || head -n 120 "$job/details"
			for guest in "$job"/claim/*; do
				((failed == 0)) || echo "the kernel's log: $results/${guest##*/}.console"
			done
		} | sed 's/^/      /'
	)
	echo "$text"
}

# fail_job JOB SECONDS FAULT [FILE-OF-DETAILS]
fail_job() {
	mkdir -p "$1/claim"
	touch "$1/log"
	[ -z "${4:-}" ] || cp "$4" "$1/details"
	echo "1 $2 $3" >"$1/verdict"
	report "$1"
}

# claim JOB: takes the job, and fails if another worker has taken it.
claim() { mkdir "$1/claim" 2>/dev/null; }

# has_work BATCH: the batch has a job that nobody has claimed.
has_work() {
	local plan
	for plan in "$results/$1"/*/plan; do
		[ -e "${plan%/plan}/claim" ] || return 0
	done
	return 1
}

# abandon BATCH FAULT: fails all unclaimed jobs of the batch, for that reason.
abandon() {
	local plan
	for plan in "$results/$1"/*/plan; do
		! claim "${plan%/plan}" || fail_job "${plan%/plan}" 0 "$2"
	done
}

# prepare KERNEL: builds for that kernel, once in a run. Only one build runs at a time, since the
# kernels share the build of the tools.
prepare() {
	local state=$results/$1.prepared
	(
		flock 9
		[ ! -s "$state" ] || exit 0
		echo failed >"$state"
		nice "$top/scripts/kdir" "$1" >/dev/null || exit
		[ -z "$build" ] || flock "$results/build.lock" "$top/scripts/build" --kernel "$1" all ||
			exit
		echo ready >"$state"
	) 9>"$results/$1.lock" >&2 && [ "$(<"$state")" = ready ]
}

# silence_limit BATCH: prints the seconds without a finished job after which its guest counts as
# stuck.
silence_limit() {
	awk 'FNR == 2 && $1 > most { most = $1 } END { print most * 3 + 600 }' "$results/$1"/*/plan
}

# boot BATCH: boots one guest, which runs jobs until none is left or one of them fails.
boot() {
	local batch=$results/$1 began=$SECONDS status=0 options=() blamed=''
	local guest limit ended vm job claims
	guest=$(mktemp "$results/$1.XXXX")
	limit=$(silence_limit "$1")
	[ ! -e "$batch/.options" ] || mapfile -t options <"$batch/.options"
	[[ $1 = debug-leaks* ]] || options+=(--no-kmemleak)
	exec {ended}< <(exec "$top/scripts/vm" --kernel "${1%%-*}" --no-build --share "$results" \
		"${options[@]}" --timeout 86400 --console "$guest.console" "${vm_options[@]}" \
		"$top/scripts/guest/run-tests" "$batch" "${guest##*/}" 2>"$guest")
	vm=$!
	while read -r -t "$limit" -u "$ended" job || { (($? > 128)) && kill "$vm"; false; }; do
		report "$job"
		began=$SECONDS
	done
	wait "$vm" || status=$?
	exec {ended}<&-

	claims=("$batch"/*/claim/"${guest##*/}"*)
	for job in "${claims[@]%/claim/*}"; do
		if [ ! -e "$job/tally" ]; then
			fail_job "$job" $((SECONDS - began)) "the guest died" "$guest"
			blamed=1
		fi
	done
	if [[ $status != 0 && -z $blamed ]]; then
		# The scan for leaks comes at the end, and any of these tests may be to blame.
		claims=("${claims[@]%/claim/*}")
		fail_job "$batch/guest-${guest##*.}" $((SECONDS - began)) \
			"the guest failed after: ${claims[*]##*/}" "$guest"
	fi
	((${#claims[@]} > 0)) || abandon "$1" "no guest would run it"
}

# run_on_host BATCH: runs the batch's unclaimed jobs without a guest.
run_on_host() {
	local queue job test limit began status
	mapfile -t queue <"$results/$1/.queue"
	for job in "${queue[@]#* }"; do
		job=$results/$1/$job began=$SECONDS status=0
		claim "$job" || continue
		{ read -r test; read -r limit; } <"$job/plan"
		FERRY_KERNEL=${1%%-*} timeout --foreground -k 30 $((limit * 3)) "$test" \
			>>"$job/log" 2>&1 </dev/null || status=$?
		echo "$status $((SECONDS - began))" >"$job/verdict"
		report "$job"
	done
}

# work_through BATCH...: runs the batches in turn, each after its special batches. A batch is called
# host, KERNEL-host, KERNEL or KERNEL-leaks.
work_through() {
	local batch batches=()
	for batch; do batches+=("$results/$batch"-+([0-9a-f])/ "$batch"); done
	for batch in "${batches[@]%/}"; do
		batch=${batch##*/}
		# A special batch is too small to be worth a second guest.
		[[ ! -e $results/$batch/.options ]] || mkdir "$results/$batch/.taken" 2>/dev/null || continue
		while has_work "$batch"; do
			if [ "$batch" != host ] && ! prepare "${batch%%-*}"; then
				abandon "$batch" "the build failed"
			elif [[ $batch = *host ]]; then
				run_on_host "$batch"
			elif has_work "$batch"; then
				boot "$batch"
			fi
		done
	done
}

# Prints the totals. Fails if any check has failed, or if there was none.
sum_up() {
	local job passed=0 failed=0 skipped=0 p f s
	for job in "$results"/*/*/; do
		p=0 f=1 s=0
		[ ! -e "$job/tally" ] || read -r p f s <"$job/tally"
		((f == 0)) || echo "failed: ${job#"$top"/}log"
		passed=$((passed + p)) failed=$((failed + f)) skipped=$((skipped + s))
	done
	echo "$passed passed, $failed failed, $skipped skipped"
	((failed == 0 && passed + skipped > 0))
}

# stop_children [PID]: ends all descendants of the process, since background jobs ignore an
# interrupt.
stop_children() {
	local child
	for child in $(ps -o pid= --ppid "${1:-$$}"); do
		kill -STOP "$child" 2>/dev/null || continue
		stop_children "$child"
		kill -TERM "$child" 2>/dev/null || :
		kill -CONT "$child" 2>/dev/null || :
	done
}
