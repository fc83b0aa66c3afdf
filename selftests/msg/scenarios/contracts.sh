# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Runs the scenarios that every transport has to pass: those for opening and closing channels,
# messages, requests, regions, and lost lanes and peers. Source this file once the transport is up
# and ferry_check is loaded. The titles at the end of each file below say what it proves.

. "$SELFTESTS/msg/scenarios/channels.sh"
. "$SELFTESTS/msg/scenarios/messages.sh"
. "$SELFTESTS/msg/scenarios/requests.sh"
. "$SELFTESTS/msg/scenarios/regions.sh"
. "$SELFTESTS/msg/scenarios/faults.sh"
