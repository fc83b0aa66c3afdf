#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The kernel's unmodified SRP initiator takes its paths from the cache.
# kernels: stock

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=selftests/softib/lib-srp.sh
. "$SELFTESTS/softib/lib-srp.sh"

asks_the_sa() { sa_reset && srp_login && softib_is 1 sa_path_requests -ge 1 && srp_logout; }

logs_in_while_the_sa_is_paused() { tell warm && paused 0 && costs 0 srp_login && srp_verify 1; }

require fio
must softib_up 3
must srp_serve 2 1
check "without Ferry, logging in asks the SA" asks_the_sa
must ferry_up
check "with Ferry warm, it logs in and works while the SA is paused" scoped logs_in_while_the_sa_is_paused
