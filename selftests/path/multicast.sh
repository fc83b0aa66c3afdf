#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A port's membership of a group is shared, and outlives the SM.
# kernels: debug

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

group=ff15:1234::7
joined="group $group member=${gids[1]} mlid=0xc"

sa_has_member() { [[ $(saquery -C softib3 -t 5000 --smkey 1 MCMR --mgid $group) = *"${gids[1]}"* ]]; }

shared() {
	subscribe && sa_reset && tell join dev=softib1 to=$group && tell join dev=softib1 to=$group &&
		await logged_times 2 "$joined" && prints 1 sa_count 1 joins && sa_has_member &&
		await logged "notice softib2 66 $group" && tell stop && sa_has_member && tell stop &&
		await logged "notice softib2 67 $group" && prints 1 sa_count 1 leaves
}

groups_are_news_only_to_ulps() {
	await sa_has_met_all && sa_reset && tell join dev=softib1 to=$group && await logged "$joined" &&
		softib_plug 3 0 && await softib_is 2 sa_reports -ge 1 && prints 1 sa_count 2 reports &&
		softib_plug 3 1 && await softib_active 3
}

# The port on adapter 2 hears of the high LID only in a path.
large_fabric() {
	sm_stop 3 && sm_start 0 && await_subnet 0 && sm_move_lid 0 3 1100 &&
		await port_shows softib3 'notices unwanted' && port_shows softib2 'notices (active|pending)' &&
		await finds dlid=1100 2 3 && await port_shows softib2 'notices unwanted' &&
		setting sa_notices 2 && await port_shows softib2 'notices active'
}

refused() {
	says -EINVAL join dev=softib1 "to=${gids[2]}" && tell join dev=softib1 to=$group pkey=0x8123 &&
		await logged 'group -EINVAL'
}

link_returns() {
	tell join dev=softib1 to=$group && await logged "$joined" && softib_plug 1 0 &&
		await logged 'group -ENETRESET' && softib_plug 1 1 && await logged_times 2 "$joined" &&
		await sa_has_member
}

new_sm() {
	tell join dev=softib1 to=$group && await logged "$joined" && sm_stop 0 && sm_start 3 &&
		await_subnet 3 && await logged 'group -ENETRESET' && await latest "member=${gids[1]}" &&
		await sa_has_member
}

device_goes() {
	tell join dev=softib1 to=$group && await logged "$joined" && softib_present 1 0 &&
		await latest -ENODEV
}

must softib_up 4
must ferry_up

scenario "with no ULP that listens, the SA reports no group" groups_are_news_only_to_ulps
scenario "two ULPs share one membership, and hear of the group's life" shared
scenario "what is no group, or what the SA refuses, is reported" refused
scenario "the port joins again when its link returns" link_returns
scenario "and under a new SM" new_sm
scenario "on a large fabric the ports do without notices, unless told otherwise" large_fabric
scenario "removing the device ends the membership" device_goes
