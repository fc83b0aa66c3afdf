#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that on InfiniBand a peer that breaks the protocol loses its lane, harms no other peer, and
# makes Ferry overflow no queue and leak no memory. The cases are in rogue/.
# Set-up: the module ferry_rogue against a Ferry node, on softib.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/msg/scenarios/rogue.sh"

must softib_up 3
rogue_suite softib "$(softib_gid 1)" "$(softib_gid 2)" 1
check "the target has overflowed no queue" softib_is 1 overflows = 0
