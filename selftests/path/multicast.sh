#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that ULPs share a port's membership of a multicast group, that the port joins again after
# losing its link or its SM, and that refusals and a removed device are reported. A port subscribes
# to notices about groups only for a ULP, and to no notices on a large fabric.
# Set-up: four softib adapters under OpenSM.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

group=ff15:1234::7
joined="group $group member=${gids[1]} mlid=0xc"

sa_has_member() { [[ $(saquery -C softib3 -t 5000 --smkey 1 MCMR --mgid $group) = *"${gids[1]}"* ]]; }

# Two ULPs that join one group cost one join and one leave, and see its creation and deletion.
shared() {
	subscribe && sa_reset && asker join dev=softib1 to=$group && asker join dev=softib1 to=$group &&
		await asker_logged_times 2 "$joined" && prints 1 sa_count 1 joins && sa_has_member &&
		await asker_logged "notice softib2 66 $group" && asker stop && sa_has_member &&
		asker stop &&
		await asker_logged "notice softib2 67 $group" && prints 1 sa_count 1 leaves
}

group_notices_need_a_subscriber() {
	await sa_clients_ready && sa_reset && asker join dev=softib1 to=$group &&
		await asker_logged "$joined" &&
		softib_plug 3 0 && await softib_is 2 sa_reports -ge 1 && prints 1 sa_count 2 reports &&
		softib_plug 3 1 && await softib_active 3
}

# A high LID marks a large fabric. Adapter 2 learns of that LID only from a path. A request that the
# restart lost would be repeated only after the SA's timeout, so none may be on its way.
large_fabric() {
	sm_stop 3 && sm_start 0 && await_subnet 0 && await sa_clients_ready && sm_move_lid 0 3 1100 &&
		await port_shows softib3 'notices unwanted' && port_shows softib2 'notices (active|pending)' &&
		await query_finds dlid=1100 2 3 && await port_shows softib2 'notices unwanted' &&
		set_scoped sa_notices 2 && await port_shows softib2 'notices active'
}

# Joining an address that is no group, or a group that the SA refuses, reports EINVAL.
refused() {
	asker_says -EINVAL join dev=softib1 "to=${gids[2]}" &&
		asker join dev=softib1 to=$group pkey=0x8123 &&
		await asker_logged 'group -EINVAL'
}

link_returns() {
	asker join dev=softib1 to=$group && await asker_logged "$joined" && softib_plug 1 0 &&
		await asker_logged 'group -ENETRESET' && softib_plug 1 1 &&
		await asker_logged_times 2 "$joined" &&
		await sa_has_member
}

new_sm() {
	asker join dev=softib1 to=$group && await asker_logged "$joined" && sm_stop 0 && sm_start 3 &&
		await_subnet 3 && await asker_logged 'group -ENETRESET' &&
		await last_logged "member=${gids[1]}" &&
		await sa_has_member
}

device_goes() {
	asker join dev=softib1 to=$group && await asker_logged "$joined" && softib_present 1 0 &&
		await last_logged -ENODEV
}

must softib_up 4
must ferry_up

path_scenario "with no ULP that listens, the SA reports no group" group_notices_need_a_subscriber
path_scenario "two ULPs share one membership, and hear of the group's life" shared
path_scenario "what is no group, or what the SA refuses, is reported" refused
path_scenario "the port joins again when its link returns" link_returns
path_scenario "and under a new SM" new_sm
path_scenario "on a large fabric the ports do without notices, unless told otherwise" large_fabric
path_scenario "removing the device ends the membership" device_goes
