#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# softib is faithful enough for the kernel's own SRP, which breaks none of its rules.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"
# shellcheck source=selftests/softib/lib-srp.sh
. "$SELFTESTS/softib/lib-srp.sh"

moved_by_rdma() {
	softib_is 2 rc/reads -gt 0 && softib_is 2 rc/writes -gt 0 &&
		softib_is 2 rc/bytes -ge $((srp_disk_mib << 20))
}

broke_no_rule() {
	local ca counter

	for ca in 1 2; do
		for counter in overflows rc/access_errors rc/timeouts; do
			prints 0 softib_get $ca $counter || return
		done
	done
}

require fio
must softib_up 3
must srp_serve 2 1
check "the initiator logs in" srp_login
check "fio reads back what it wrote" srp_verify $srp_disk_mib
check "the target moved it by RDMA" moved_by_rdma
check "neither end broke a rule" broke_no_rule
