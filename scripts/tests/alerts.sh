#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the example alerting rules for Prometheus are valid, and that each fires for its own
# fault and for no other. selftests/admin/two-rails.sh checks the metrics that the rules use.
# Set-up: promtool on the host, with the series in alerts.yml.
#
# kernels: none

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

promtool() { "$top/scripts/in-root" promtool "$@"; }

check "the rules are valid" promtool check rules --lint-fatal "$top/Documentation/examples/ferry-alerts.yml"
check "each alert fires for its fault, and for nothing else" promtool test rules "$top/scripts/tests/alerts.yml"
