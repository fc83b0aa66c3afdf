# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The default nodes of two namespaces, on two separate rails, as their admins see them.

# shellcheck source=selftests/lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

a=a b=b wire=rxe

left() { ferry -n left "$@"; }

right() { ferry -n right "$@"; }

two_rails() {
	rxe_pair && rxe_link 1 && rxe_netem 1 && load_module ferry_check &&
		wire_end a 10.0.0.1 rxe_l0 left && wire_end b 10.0.0.2 rxe_r0 right
}

# The clients a and b, which start the two nodes.
clients() { ulp "client a netns=${netns_fd[a]}; client b netns=${netns_fd[b]}"; }

# ends_with STATUS REGEX COMMAND...: what it has printed stays in $output.
ends_with() {
	local status=0

	output=$("${@:3}" 2>&1) || status=$?
	matches "$output" "$2" && equal "$status" "$1"
}

# counts NUMBER ARGUMENT...: ferry lists so many.
counts() {
	local lines

	"$2" -H "${@:3}" >"$TMP/list" && mapfile -t lines <"$TMP/list" || return
	equal "${#lines[@]}" "$1" || ! cat "$TMP/list"
}

two_lanes() { await counts 2 left lane --state up; }

# afterwards COMMAND...: undoes a change once the scenario's subshell has ended.
afterwards() { echo "${*@Q}" >>"$TMP/afterwards"; }

set_rules() { afterwards ferry port rules clear && ferry port rules set "$@" >/dev/null; }

cut_second_rail() { afterwards heal_second_rail && netem_set left veth_l1 loss 100%; }

# For a moment, the cache may still say that the neighbour does not answer.
heal_second_rail() { netem_set left veth_l1 && await left resolve 10.0.1.2 >/dev/null; }
