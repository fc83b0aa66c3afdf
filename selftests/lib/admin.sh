# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# The set-up of the tests in admin/: the namespaces left and right, joined by two rxe cables (rails)
# in separate subnets. The default node of left is a, and that of right is b. Source this file after
# system.sh. It brings in msg.sh, and sets that library's a, b and transport.

# shellcheck source=selftests/lib/msg.sh
. "$SELFTESTS/lib/msg.sh"

a=a b=b transport=rxe

# left ARGUMENT..., right ARGUMENT...: runs `ferry` for that namespace.
left() { ferry -n left "$@"; }
right() { ferry -n right "$@"; }

# two_rails: creates the namespaces and the rails, and loads the checking ULP.
two_rails() {
	rxe_pair && rxe_link 1 && rxe_netem 1 && load_module ferry_check &&
		define_node a 10.0.0.1 rxe_l0 left && define_node b 10.0.0.2 rxe_r0 right
}

# lists_rows COUNT ferry|left|right ARGUMENT...: that list has exactly COUNT rows.
lists_rows() {
	local lines

	"$2" -H "${@:3}" >"$TMP/list" && mapfile -t lines <"$TMP/list" || return
	equal "${#lines[@]}" "$1" || ! cat "$TMP/list"
}

# two_lanes: waits until left has two lanes that are up.
two_lanes() { await lists_rows 2 left lane --state up; }

# cut_second_rail: drops all that left sends on the second rail, until healed.
cut_second_rail() { until_healed heal_second_rail && netem_set left veth_l1 loss 100%; }

# heal_second_rail: undoes that, and waits until the neighbour resolves. For a moment the cache may
# still hold the answer that the neighbour is unreachable.
heal_second_rail() { netem_set left veth_l1 && await left resolve 10.0.1.2 >/dev/null; }
