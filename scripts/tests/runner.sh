#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that scripts/test fails a test that triggers a kernel warning, leaves something behind,
# hangs, stops early or skips in CI, and that it then runs the remaining tests in a clean guest.
# Set-up: a generated suite with one test for each case, in stock guests.
#
# kernels: stock
# long: on

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

# write_test NAME BODY [HEADER]
write_test() {
	printf '#!/bin/bash\n%s\n. %q\n%s\n' "${3:-#}" "$top/selftests/lib/system.sh" "$2" >"$suite/$1.sh"
	chmod +x "$suite/$1.sh"
}

# The guests have to see the tests, so they go into the checkout.
suite=$(mktemp -d "$top/build/suite.XXXXXX")
defer rm -r "$suite"
write_test 1-dies 'check first true; modprobe ferry_fault kind=warning'
write_test 2-skips 'skip_all for a reason'
write_test 3-leaves-netns 'check first true; ip netns add leftover'
write_test 4-hangs 'trap - EXIT; pause 1000' $'# timeout: 2\n# append: a.b=1 c.d'
write_test 5-passes 'check clean not test -e /run/netns/leftover; check second not grep -q a.b=1 /proc/cmdline'
echo -e '#!/bin/sh\necho ok 1' >"$suite/6-stops.sh"
chmod +x "$suite/6-stops.sh"
write_test 7-appends 'check parameters grep -q "a.b=1 c.d$" /proc/cmdline' '# append: a.b=1 c.d'

CI=1 run "$top/scripts/test" --no-build --kernel stock --results "$TMP/results" "$suite"
check "a kernel warning fails its test" \
	matches "$out" '1-dies.*guest died.*a warning on request.*reported a fault'
check "a skip names its reason, and fails in CI" \
	matches "$out" '2-skips.*SKIP for a reason.*no test may skip'
check "what a test leaves behind fails it" matches "$out" '3-leaves-netns.*not clean up.*netns/leftover'
check "a test that hangs fails" matches "$out" '4-hangs.*it hung'
check "later tests get a clean guest" matches "$out" 'ok +[^ ]*5-passes +2 checks'
check "a test that stops before its plan fails" matches "$out" '6-stops.*no complete verdict'
check "a test gets the kernel parameters that it names" matches "$out" 'ok +[^ ]*7-appends'
check "the test with the longer limit goes first" matches "$out" '7-appends.*4-hangs'
check "the run fails, and ends with the totals" ended_with 1 '6 passed, 5 failed, 1 skipped'
