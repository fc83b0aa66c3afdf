#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The message service keeps its contracts on iWARP.
# kernels: stock
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

# softib.sh sweeps all sizes. Here only those at the edges of the device's limits matter.
# shellcheck disable=SC2034 # by_speed reads it.
[ -n "${FERRY_THOROUGH:-}" ] || brief=1
must wire_up siw
must load_module ferry_check
# shellcheck source=selftests/msg/lib-suite.sh
. "$SELFTESTS/msg/lib-suite.sh"
