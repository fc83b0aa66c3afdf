#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that selftests/lib/ktap.sh prints valid KTAP and lets no failure pass: not a failed step,
# an early exit, a misspelt command or a test that checks nothing. Deferred commands run in reverse
# order.
# Set-up: small test scripts on the host.
#
# kernels: none

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

# gives BODY STATUS REGEX: a test with that body ends with the status, and its output matches.
gives() {
	run bash -c ". \"\$1\"; $1" test "$top/selftests/lib/ktap.sh"
	ended_with "$2" "$3"
}

check "results are KTAP" gives 'check a true' 0 $'^KTAP version 1\nok 1 a\n1..1$'
check "a failure shows its output" gives 'check a equal 1 2; check b true' 1 "# +'2'.not ok 1 a"
check "checking nothing fails" gives : 1 'checked nothing'
check "a failed step ends the test" gives 'must false; check a true' 1 'broke down.1..1$'
check "an early exit fails" gives 'check a true; exit 3' 1 'ended with status 3'
# shellcheck disable=SC2016 # The variable is the inner shell's.
for call in f 'await f'; do
	check "dying in 'check $call' shows why" \
		gives 'f() { : "$absent"; }; check a '"$call" 1 '# .*absent: unbound'
done
check "a misspelt command fails" gives 'absent_command; check a true' 1 'command not found'
check "not does not turn that into success" gives 'check a not absent_command' 1 'not ok 1 a'
check "await has a deadline" gives 'AWAIT_SECONDS=0 check a await false' 1 'gave up'
check "await tries again" gives 'n=0; check a await let "++n > 2"' 0 'ok 1 a'
check "cleaning up goes backwards, also after a failure" \
	gives 'defer echo "a  b"; defer echo c; must false' 1 $'c\na  b\n'
check "a scope cleans up at its end" \
	gives 'defer echo a; scoped defer echo b; check c true' 0 $'b\nok 1 c\na'
check "a skip has kselftest's status" gives 'skip_all why' 4 '# SKIP why'
check "a figure has to be a number" gives 'figure key ""' 1 'not a key and a number'
