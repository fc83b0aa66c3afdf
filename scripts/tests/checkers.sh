#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The debug kernel's checkers fail a run, though the script succeeds.
# kernels: debug

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

in_guest 'modprobe ferry_fault kind=use-after-free; exit 0' --no-kmemleak
check "a KASAN report fails the run" ended_with 125 'KASAN: slab-use-after-free'

in_guest 'modprobe ferry_fault kind=lock-order; exit 0' --no-kmemleak
check "a lockdep report fails the run" ended_with 125 'circular locking dependency'

in_guest 'modprobe ferry_fault kind=leak'
check "a leak fails the run" ended_with 125 'ferry_fault.*leaked memory'
