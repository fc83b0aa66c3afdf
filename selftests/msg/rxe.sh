#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The message service keeps its contracts on RoCE.
# kernels: stock
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

must wire_up rxe
must load_module ferry_check
# shellcheck source=selftests/msg/lib-suite.sh
. "$SELFTESTS/msg/lib-suite.sh"
