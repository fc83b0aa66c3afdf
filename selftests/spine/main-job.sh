#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that Ferry does its main job. A path equals OpenSM's record, a second query for it costs no
# SA request, ferryd resolves a name, the example ULP and `ferry ping` exchange messages, and the
# module unloads cleanly.
# Set-up: three softib adapters under OpenSM, and two namespaces joined by rxe.
#
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/spine/scenarios/main-job.sh"

# Runs a user's command silently. demo.sh defines a version that prints it.
show() { "$@"; }

main_job
