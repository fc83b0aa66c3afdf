# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# For the tests of ferryd, ferry and the netlink family.

# shellcheck source=selftests/lib.sh
. "${BASH_SOURCE[0]%/*}/../lib.sh"
# shellcheck source=selftests/lib-net.sh
. "$SELFTESTS/lib-net.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"

ferryd_log=$TMP/ferryd.log
ferryd_config=$TMP/ferryd.toml
# A command that ferryd is started under.
ferryd_wrapper=()
ferryd_pid=''
scripts=$SELFTESTS/resolver

# share_programs: with other users, who cannot be expected to reach the checkout.
share_programs() {
	chmod 755 "$TMP" && mkdir "$TMP/bin" &&
		cp "$(command -v ferry)" "$(command -v ferryd)" "$scripts/acm.py" "$TMP/bin/" &&
		PATH=$TMP/bin:$PATH
}

# configure LINE...: the configuration, with ibacm's files in $TMP.
configure() { printf '%s\n' "ibacm-dir = '$TMP'" "$@" >"$ferryd_config"; }

# ferryd_spawn ARGUMENT...: does not wait for it.
ferryd_spawn() {
	: >"$ferryd_log"
	"${ferryd_wrapper[@]}" ferryd "$@" >>"$ferryd_log" 2>&1 &
	ferryd_pid=$!
	defer stop_process "$ferryd_pid"
}

# ferryd_start [ARGUMENT...]: with the configuration; returns once it has preloaded.
ferryd_start() { ferryd_spawn --config "$ferryd_config" "$@" && await logged 'ferryd: ready'; }

ferryd_stop() { stop_process "$ferryd_pid"; }

ferryd_kill() {
	kill -KILL "$ferryd_pid"
	wait "$ferryd_pid" 2>/dev/null
	return 0
}

# ferryd_reload [REGEX]: empties the log, and waits for the outcome there.
ferryd_reload() {
	: >"$ferryd_log"
	kill -HUP "$ferryd_pid" && await logged "${1:-ferryd: reloaded}"
}

logged() { matches "$(<"$ferryd_log")" "$1"; }

# preloaded COUNT: so many ports have been, according to the log.
preloaded() { equal "$(grep -c preloaded "$ferryd_log")" "$1"; }

# says REGEX COMMAND...: it succeeds, and its output matches.
says() {
	local output

	output=$("${@:2}" 2>&1) || { echo "$output" && return 1; }
	matches "$output" "$1"
}

# refuses REGEX COMMAND...: it fails with status 1, and its output matches.
refuses() {
	local output status

	output=$("${@:2}" 2>&1)
	status=$?
	matches "$output" "$1" && equal "$status" 1
}

# reaches CA ARGUMENT...: `ferry resolve` gives the path to that adapter.
reaches() { learn "$1" && says "^$gid .* dlid $lid " ferry resolve "${@:2}"; }

# learn CA: sets gid and lid, without the cost of a subshell.
learn() {
	printf -v gid 'fe80::200:0:0:%x01' $(($1 + 1))
	read -r lid <"/sys/class/infiniband/softib$1/ports/1/lid" && lid=$((lid))
}

# json_has FILTER COMMAND...: the command prints JSON of which the jq filter is true.
json_has() {
	local output

	output=$("${@:2}") && echo "$output" && [ -n "$output" ] && jq -e "$1" <<<"$output"
}

# counter NAME [--daemon]
counter() { [[ $'\n'$(ferry stats "${@:2}") =~ $'\n'$1\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

# counter_is NAME OPERATOR VALUE [--daemon]
counter_is() { test "$(counter "$1" "${@:4}")" "$2" "$3"; }

# asks_sa COUNT COMMAND...: it succeeds, and the SA gets that many path requests.
asks_sa() { sa_reset && "${@:2}" && equal "$(sa_count '')" "$1"; }

# as_user UID[:GROUP,...] COMMAND...
as_user() {
	local uid=${1%:*} groups=--clear-groups

	[[ $1 != *:* ]] || groups=--groups=${1#*:}
	setpriv --reuid "$uid" --regid "$uid" "$groups" "${@:2}"
}

# start_python LOG SCRIPT ARGUMENT...: one of this directory's, until it prints "ready".
start_python() {
	: >"$1"
	python3 -BS "$scripts/$2" "${@:3}" >>"$1" 2>&1 &
	defer stop_process $!
	await has_line ready "$1"
}

# has_line TEXT FILE
has_line() { matches $'\n'"$(<"$2")"$'\n' $'\n'"$1"$'\n'; }

# describe_node CA TEXT: before OpenSM starts, or it has to sweep. Bash's own
# printf would write each line apart.
describe_node() { env printf %s "$2" >"/sys/class/infiniband/softib$1/node_desc"; }

# dump_routes SL: the first four adapters as OpenSM's dump has them, with that SL on every path
# from adapter 0.
dump_routes() {
	local ca to

	for ca in 0 1 2 3; do
		learn "$ca"
		printf 'Channel Adapter 0x020000000000%02x01, base LID %d, "softib%d", port 1\n' \
			$((ca + 1)) "$lid" "$ca"
		echo '# LID  : SL : MTU : RATE'
		for to in 0 1 2 3; do
			learn "$to"
			printf '0x%04X : %-2d : 4   : 3\n' "$lid" $((ca ? 0 : $1))
		done
		echo
	done
}
