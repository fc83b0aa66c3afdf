#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The message service keeps its contracts on InfiniBand.
# timeout: 900
# kmemleak: on

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

must wire_up softib
must load_module ferry_check
# shellcheck source=selftests/msg/lib-suite.sh
. "$SELFTESTS/msg/lib-suite.sh"

for ca in 1 2; do
	for counter in overflows rc/rnr_naks rc/access_errors; do
		check "softib$ca has counted no $counter" softib_is "$ca" "$counter" = 0
	done
done
