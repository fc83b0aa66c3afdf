# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The suite that every wire passes. Source this once the wire is up and the ULP is loaded.

# shellcheck source=selftests/msg/suite/lib-channels.sh
. "$SELFTESTS/msg/suite/lib-channels.sh"
# shellcheck source=selftests/msg/suite/lib-messages.sh
. "$SELFTESTS/msg/suite/lib-messages.sh"
# shellcheck source=selftests/msg/suite/lib-requests.sh
. "$SELFTESTS/msg/suite/lib-requests.sh"
# shellcheck source=selftests/msg/suite/lib-regions.sh
. "$SELFTESTS/msg/suite/lib-regions.sh"
# shellcheck source=selftests/msg/suite/lib-faults.sh
. "$SELFTESTS/msg/suite/lib-faults.sh"
