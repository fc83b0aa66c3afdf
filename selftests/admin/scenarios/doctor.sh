# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# The scenarios of admin/two-rails.sh for `ferry doctor`. Each causes one fault, or none, and checks
# the doctor's findings.

# doctor_finds REGEX [ARGUMENT...]: left's doctor reports that error on the way to 10.0.0.2.
doctor_finds() { refuses "error +$1" left doctor "${@:2}" 10.0.0.2; }

# doctor_passes REGEX [ARGUMENT...]: the doctor's output matches, with no error and no warning
# except that ferryd is not running. The doctor returns as soon as all is well, so the long wait
# costs nothing.
doctor_passes() {
	says "$1" left doctor --wait 60000 "${@:2}" 10.0.0.2 &&
		not matches "${output/warning resolver/}" 'warning|error' 2>/dev/null
}

set_rules() { until_healed ferry port rules clear && ferry port rules set "$@" >/dev/null; }

no_listener() {
	doctor_finds "listener +nothing listens on port number 7470 at 10.0.0.2: .*'ferry set echo on'"
}

other_port_number() {
	default_nodes_up
	ulp listen c client=b
	doctor_finds 'listener +the port number differs: 10.0.0.2 listens on 7470, not on 7500' \
		--port-number 7500
	ulp "node far addrs=10.0.1.2 port=7600 netns=${netns_fd[b]}; client far node=far; unregister b"
	ulp "listen d client=far; connect d client=a to=10.0.1.2 port=7600"
	channel_wait d
	refuses "listens on 7600, not on 7470: run 'ferry set port 7600' here" left doctor 10.0.1.2
}

# The doctor reports no fault for two good rails, whether they are idle, busy or on standby.
healthy() {
	default_nodes_up
	ulp listen c client=b
	doctor_passes "ok +connection +10.0.0.2 answers: host $HOSTNAME.*rxe_l0/1 to 10.0.0.2, is up"
	matches "$output" 'ok +lane .* from rxe_l1/1 to 10.0.1.2, is up at MTU 1024'
	ulp "connect c client=a to=10.0.0.2"
	channel_wait c
	ulp start c len=1000 count=0 burst=8 gap_us=20000
	set_rules standby:device=rxe_r1
	await doctor_passes 'rxe_l1/1 to 10.0.1.2, stands by'
}

# It is no fault that left's second port has no lane, if the peer has only one port.
one_port_there() {
	ulp "client a netns=${netns_fd[a]}"
	node_up b
	ulp listen c client=b
	doctor_passes 'ok +adapter +rxe_l1/1 has no lane, as the peer has only one roce port'
}

stalled_service() {
	default_nodes_up
	channel c on=recv do=stall
	ulp start c len=1000 count=3
	ulp_wait c.0 actions=1
	doctor_finds "service +the service c is stalled on $HOSTNAME .10.0.0.2.: .* none of 3024 bytes" \
		--wait 300
	refuses 'error +service +the service c is stalled here: .* its client b has' right doctor --wait 300
}

dead_second_rail() {
	default_nodes_up
	ulp listen c client=b
	cut_second_rail
	doctor_finds 'adapter +a second adapter has no lane: rxe_l1/1 .*never:device=rxe_l1/1' \
		--wait 300
	matches "$output" "no port here reaches the peer's 10.0.1.2"
	set_rules never:interface=veth_l1
	doctor_passes 'rxe_l0/1 to 10.0.0.2, is up'
}

# The doctor names a rule that excludes every port, and warns of a rule that matches none.
rules_in_the_way() {
	default_nodes_up
	ulp listen c client=b
	set_rules 'never:device=rxe_l*' use:device=mlx5_9
	doctor_finds "rules +the rules for ports at one end exclude the port .*'ferry port rules'"
	matches "$output" 'warning +rules +the rule use:device=mlx5_9 matches no port'
}

smaller_mtu_there() {
	default_nodes_up
	ulp listen c client=b
	until_healed ip -n left link set veth_l0 mtu 1500
	ip -n left link set veth_l0 mtu 9000
	doctor_finds 'mtu +lane [0-9]+, from rxe_l0/1 to 10.0.0.2, works only at MTU 1024: large packets .* same MTU'
}

# The second cable carries no IP packet of 512 bytes or more.
large_packets_lost() {
	tc -n right -batch - <<-EOF
		qdisc add dev veth_r1 clsact
		filter add dev veth_r1 ingress prio 1 protocol ip u32 match u16 0 0xfe00 at 2 action pass
		filter add dev veth_r1 ingress prio 2 protocol ip u32 match u32 0 0 action drop
	EOF
	default_nodes_up
	channel c
	await doctor_finds 'mtu +lane [0-9]+, from rxe_l1/1 to 10.0.1.2, loses large packets at every MTU' \
		--wait 0
}
