#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that Ferry does its main job. A path equals OpenSM's record, a second query for it costs no
# SA request, ferryd resolves a name, the example ULP and `ferry ping` exchange messages, the
# module unloads cleanly, and an unmodified program keeps its connection when a cable is cut.
# Set-up: three softib adapters under OpenSM, and two namespaces joined by rxe.
#
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/spine/scenarios/main-job.sh"

# These keep a user's commands silent. demo.sh defines versions that print them.
show() { "$@"; }
show_command() { :; }

main_job
