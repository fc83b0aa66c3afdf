#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A path from OpenSM, again from the cache, by name, and messages over it.
# kmemleak: on

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/spine/lib-job.sh
. "$SELFTESTS/spine/lib-job.sh"

# Only the demo shows its commands.
show() { "$@"; }

main_job
