#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a stock OpenSM can manage a softib subnet: it applies partitions, notices adapters
# that go and return, moves a LID and fails over to a standby. IPoIB works throughout.
# Set-up: four adapters under OpenSM. Ferry is not loaded.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"

# partitions MEMBERSHIP-OF-ADAPTER-3
partitions() {
	cat >"$TMP/partitions" <<-EOF
		Default=0x7fff, ipoib: ALL=full;
		storage=0x0001: $(softib_guid 1)=full, $(softib_guid 2)=limited, $(softib_guid 3)=$1;
	EOF
}

has_members() { softib_has_pkey 1 0x8001 && softib_has_pkey 2 0x0001 && not softib_has_pkey 0 0x8001; }

promotes_a_member() {
	partitions full && sm_sweep 0 && await softib_has_pkey 3 0x8001 &&
		await sa_path 2 3 --pkey 0x8001
}

removes_an_adapter() {
	softib_present 3 0 && not test -e /sys/class/infiniband/softib3 &&
		await not sa_path 1 3 && sa_path 1 2
}

adds_it_again() {
	softib_present 3 1 && await softib_active 3 && softib_has_pkey 3 0x8001 && await sa_path 3 1
}

carries_ipoib() {
	sa_reset
	ipoib_up 1 && ipoib_up 2 && ipoib_up 3 && await ipoib_reaches 1 2 &&
		softib_is 1 sa_joins -ge 1 && softib_is 1 sa_path_gets -ge 1
}

broadcast_members() { saquery -C softib0 -t 5000 --smkey 1 MCMR --mlid 0xc000 | grep -c PortGid; }

# IPoIB leaves and rejoins its groups after any event on its port, so no leave means no event.
moves_a_lid() {
	local lid

	lid=$(softib_lid 1)
	sa_reset
	sm_move_lid 0 2 100 "${options[@]}" &&
		equal "$(sa_path_field dlid 1 2) $(softib_lid 1)" "100 $lid" &&
		softib_is 1 sa_leaves = 0 && prints 3 broadcast_members
}

# The switch keeps the old OpenSM's table until a second member joins some group.
broadcasts_after_a_join() { ipoib_up 0 && await ipoib_reaches 0 1 && await ipoib_reaches 3 2; }

fails_over() {
	sm_start 3 "${options[@]}" && await sm_is_standby 3 && sm_stop 0 && await_subnet 3 &&
		await prints "$(softib_lid 3)" softib_sm_lid 1 && await sa_path 1 2
}

options=(-P "$TMP/partitions")
partitions limited
must softib_up 4 "${options[@]}"
check "full and limited members get their P_Keys" has_members
check "a limited member has a path to a full one" sa_path 2 1 --pkey 0x8001
check "two limited members have none" not sa_path 2 3 --pkey 0x8001
check "a sweep promotes a member" promotes_a_member
check "a removed adapter leaves the subnet" removes_an_adapter
check "it comes back with its partitions" adds_it_again
check "IPoIB carries a ping" carries_ipoib
check "one LID moves, unseen by the other ports" moves_a_lid
check "a new neighbour finds it through the old broadcast group" broadcasts_after_a_join
check "a standby takes over" fails_over
