#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a report from lockdep, KASAN or kmemleak fails a run even if its script succeeds.
# Set-up: debug guests in which the module ferry_fault commits each fault.
#
# kernels: debug
# long: on

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=selftests/lib/kernel-faults.sh
. "$top/selftests/lib/kernel-faults.sh"

# The lockdep fault comes first, since KASAN's report turns lockdep off.
in_guest 'modprobe ferry_fault kind=lock-order; rmmod ferry_fault; echo "<3>the next fault" >/dev/kmsg
	modprobe ferry_fault kind=use-after-free; exit 0' --no-kmemleak --append panic_on_warn=0
check "a lockdep report fails the run" ended_with 125 'circular locking dependency.*reported a fault'
check "and so would KASAN's" \
	matches "$(sed '1,/the next fault/d' "$TMP/console" | kernel_faults)" 'KASAN: slab-use-after-free'

# The guest has to see the test, so it goes into the checkout.
suite=$(mktemp -d "$top/build/suite.XXXXXX")
defer rm -r "$suite"
printf '%s\n' '#!/bin/bash' '# kmemleak: on' ". ${top@Q}/selftests/lib/system.sh" \
	'check loads load_module ferry_fault kind=leak' >"$suite/leaky.sh"
chmod +x "$suite/leaky.sh"
run "$top/scripts/test" --no-build --kernel debug --results "$TMP/results" "$suite"
check "a leak fails the run, which names the guest's tests" \
	ended_with 1 'failed after: [^ ]*leaky.*unreferenced object.*leaked memory'
