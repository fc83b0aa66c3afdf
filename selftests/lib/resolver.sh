# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Running ferryd, and asking it for names on a softib subnet. Source this file after system.sh.
#
# Globals:
#   ferryd_config   the file that ferryd_configure writes
#   ferryd_log      the file that holds ferryd's output
#   ferryd_pid      the process ID of the ferryd that was started last
#   ferryd_wrapper  a command under which ferryd is started; a test may set it
#   scripts         the directory of the Python helpers
#   gid, lid        set by read_address

ferryd_config=$TMP/ferryd.toml
ferryd_log=$TMP/ferryd.log
ferryd_pid=''
ferryd_wrapper=()
scripts=$SELFTESTS/resolver

# share_programs: copies ferry, ferryd and acm.py to $TMP/bin, and puts that first in PATH. Users
# other than root may be unable to reach the checkout.
share_programs() {
	chmod 755 "$TMP" && mkdir "$TMP/bin" &&
		cp "$(command -v ferry)" "$(command -v ferryd)" "$scripts/acm.py" "$TMP/bin/" &&
		PATH=$TMP/bin:$PATH
}

# ferryd_configure LINE...: writes the configuration, in which $TMP is the directory of ibacm's
# files.
ferryd_configure() { printf '%s\n' "ibacm-dir = '$TMP'" "$@" >"$ferryd_config"; }

# ferryd_spawn ARGUMENT...: starts ferryd with an empty log, and does not wait for it.
ferryd_spawn() {
	: >"$ferryd_log"
	"${ferryd_wrapper[@]}" ferryd "$@" >>"$ferryd_log" 2>&1 &
	ferryd_pid=$!
	defer stop_process "$ferryd_pid"
}

# ferryd_start [ARGUMENT...]: starts ferryd with the configuration, and waits until it is ready.
ferryd_start() {
	ferryd_spawn --config "$ferryd_config" "$@" && await ferryd_logged 'ferryd: ready'
}

# ferryd_stop: ends ferryd with SIGTERM.
ferryd_stop() { stop_process "$ferryd_pid"; }

# ferryd_kill: ends ferryd with SIGKILL.
ferryd_kill() {
	kill -KILL "$ferryd_pid"
	wait "$ferryd_pid" 2>/dev/null
	return 0
}

# ferryd_reload [REGEX]: empties the log, sends SIGHUP, and waits until the log matches. By default
# it waits for a successful reload.
ferryd_reload() {
	: >"$ferryd_log"
	kill -HUP "$ferryd_pid" && await ferryd_logged "${1:-ferryd: reloaded}"
}

# ferryd_logged REGEX: the log matches.
ferryd_logged() { matches "$(<"$ferryd_log")" "$1"; }

# preloaded COUNT: the log says that ferryd has preloaded the paths of exactly COUNT ports.
preloaded() { equal "$(grep -c preloaded "$ferryd_log")" "$1"; }

# read_address CA: sets gid and lid to the adapter's, without the cost of a subshell.
read_address() {
	printf -v gid 'fe80::200:0:0:%x01' $(($1 + 1))
	read -r lid <"/sys/class/infiniband/softib$1/ports/1/lid" && lid=$((lid))
}

# resolves_to CA ARGUMENT...: `ferry resolve ARGUMENT...` prints a path to that adapter.
resolves_to() { read_address "$1" && says "^$gid .* dlid $lid " ferry resolve "${@:2}"; }

# start_python LOG SCRIPT ARGUMENT...: starts a Python helper, and waits until it prints "ready".
start_python() {
	: >"$1"
	python3 -BS "$scripts/$2" "${@:3}" >>"$1" 2>&1 &
	defer stop_process $!
	await has_line ready "$1"
}

# dump_routes SL: prints the paths between the first four adapters in the form of OpenSM's dump. The
# paths from adapter 0 have that SL, and the others have SL 0.
dump_routes() {
	local ca to

	for ca in 0 1 2 3; do
		read_address "$ca"
		printf 'Channel Adapter 0x020000000000%02x01, base LID %d, "softib%d", port 1\n' \
			$((ca + 1)) "$lid" "$ca"
		echo '# LID  : SL : MTU : RATE'
		for to in 0 1 2 3; do
			read_address "$to"
			printf '0x%04X : %-2d : 4   : 3\n' "$lid" $((ca ? 0 : $1))
		done
		echo
	done
}
