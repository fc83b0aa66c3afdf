#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the message service keeps its contracts on RoCE. scenarios/contracts.sh lists them.
# Set-up: two nodes in separate namespaces, joined by rxe.
#
# kernels: stock
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# softib.sh tries every size. Here only the sizes at the edges of the device's limits matter.
# shellcheck disable=SC2034 # full_or_brief reads it.
[ -n "${FERRY_THOROUGH:-}" ] || brief=1
must transport_up rxe
must load_module ferry_check
. "$SELFTESTS/msg/scenarios/contracts.sh"
