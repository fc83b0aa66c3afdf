#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# On InfiniBand, a peer that breaks the protocol loses its lane and harms no other.
# kernels: debug
# kmemleak: on

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"
# shellcheck source=selftests/msg/lib-rogue.sh
. "$SELFTESTS/msg/lib-rogue.sh"

must softib_up 3
rogue_suite softib "$(softib_gid 1)" "$(softib_gid 2)" 1
check "the target has overflowed no queue" softib_is 1 overflows = 0
