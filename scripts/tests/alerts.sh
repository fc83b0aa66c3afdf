#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The alerting rules for Prometheus. selftests/admin/two-rails.sh checks the metrics that they use.
# kernels: none

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

promtool() { "$top/scripts/in-root" promtool "$@"; }

check "the rules are valid" promtool check rules --lint-fatal "$top/Documentation/examples/ferry-alerts.yml"
check "each alert fires for its fault, and for nothing else" promtool test rules "$top/scripts/tests/alerts.yml"
