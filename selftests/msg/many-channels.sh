#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a session carries as many channels as session_max_channels allows, also across a
# reconnection, and that either end refuses one more with EMFILE. It opens 600 channels, or 16,384
# with FERRY_THOROUGH=1.
# Set-up: two nodes on softib.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# for_channels COUNT COMMAND: runs the ULP's command for each number below COUNT, with the number in
# place of each #.
for_channels() {
	local i batch=''

	for ((i = 0; i < $1; i++)); do
		batch+="${batch:+; }${2//#/$i}"
		((${#batch} < 3800 && i < $1 - 1)) || { ulp "$batch" && batch=''; }
	done
}

# many COUNT: that many channels open and work, and no further one opens.
many() {
	ulp listen s "client=$b" elastic=1
	for_channels "$1" "connect c# service=s client=$a to=${address[$b]} elastic=1 timeout_ms=600000"
	for_channels "$1" "wait c# connected=1"
	connect_fails EMFILE beyond service=s elastic=1
	ulp listen back "client=$a"
	ulp connect back "client=$b" "to=${address[$a]}"
	end_fails back EMFILE

	for_channels "$1" "start c# kind=request len=8,600 parallel=1"
	ulp reconnect c0
	for_channels "$1" "wait c# succeeded=2 answer_bytes=608"
}

# Both nodes share the machine's setting. To make only the acceptor refuse, the limit is lowered
# while the request to open the channel is held back.
acceptor_refuses() {
	channel c
	softib_set 1 rc/hold 1
	ulp connect beyond service=c "client=$a" "to=${address[$b]}"
	await session_has 2
	ferry set session_max_channels 1
	end_is beyond disconnected=0
	softib_set 1 rc/hold 0
	end_fails beyond EMFILE
	exchange_messages c
}

session_has() { matches "$(rows ferry peer list --node "$a")" " channels $1\b"; }

count=600
[ -z "${FERRY_THOROUGH:-}" ] || count=16384
must transport_up softib
must load_module ferry_check
must ferry set node_max_accepted 20000
must ferry set peer_silence_ms 60000

with_setting session_max_channels $count \
	between_nodes "$count elastic channels share a session, and neither end opens another" many $count
with_setting session_max_channels 100 \
	between_nodes "a peer with a lower limit refuses with EMFILE" acceptor_refuses
