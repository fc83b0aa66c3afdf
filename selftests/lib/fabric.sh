# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034,SC2154
# A fabric of many switches under OpenSM, a collector, and the caches between the collector and a
# node. Source this file after system.sh. It brings in resolver.sh.
#
# HOST is a number that fabric/generate.py has given. Hosts 0 to 3 are softib's adapters: OpenSM and
# the collector use softib0, the node is softib1, and the oracle asks through softib3.
#
# Globals:
#   fabric         the directory of the fabric's files, the keys and the snapshots
#   fabric_hosts   the number of hosts at the start. The host with that number can join.
#   fabric_engine  OpenSM's routing engine
#   sm_options     the options that every OpenSM gets
#   narrow_link    the switch and the port of the one link that is 1X
#   collector_pid  by name, the process ID of a collector that is apart from the node's ferryd
#   nginx_pid      by name, that of an nginx

# shellcheck source=selftests/lib/resolver.sh
. "$SELFTESTS/lib/resolver.sh"

fabric=$TMP/fabric
narrow_link='2c90200000000 1'
declare -A collector_pid=() nginx_pid=()

#
# The fabric
#

# host_port HOST: prints the host's node GUID and port number, as softib_change takes them.
host_port() { printf '%x 1\n' $(($1 < 4 ? 0x0200000000000100 + ($1 << 8) : 0x2c90300000000 | $1 << 4)); }

# host_guid HOST, host_gid HOST: prints the GUID or the GID of a passive host's port.
host_guid() { printf '0x%016x\n' $((0x2c90300000001 | $1 << 4)); }
host_gid() { printf 'fe80::2:c903:0:%x\n' $(($1 << 4 | 1)); }

# fabric_up SHAPE HOSTS ENGINE [SM-OPTION...]: cables the fabric, starts OpenSM with partitions and
# no fallback, and waits until that engine has routed the fabric.
fabric_up() {
	fabric_hosts=$2 fabric_engine=$3
	sm_options=(-R "$3,no_fallback" -P "$fabric/partitions" "torus_config=$fabric/torus-2QoS.conf"
		"${@:4}")
	[ "$3" != ftree ] || sm_options+=(-a "$fabric/roots")
	mkdir "$fabric" && defer rm -r "$fabric" &&
		python3 -BS "$SELFTESTS/fabric/generate.py" "$1" "$2" "$fabric" &&
		softib_load 4 one_switch=0 vls=8 && softib_cable "$fabric/topology" &&
		softib_change "link $(host_port "$2") 0" "speed $narrow_link 2500" &&
		sm_start 0 "${sm_options[@]}" && await_subnet 0 &&
		has_line ".* $3 tables configured on all switches" "$softib_run/sm0/log"
}

# The options of an OpenSM with the fabric's QoS policy.
with_policy=(-Q -Y "$fabric/qos-policy")

sweeps_exceed() { (($(grep -c 'SUBNET UP' "$softib_run/sm0/log") > $1)); }

# swept_after COMMAND...: runs the command, and waits until OpenSM has swept the fabric.
swept_after() {
	local before

	before=$(grep -c 'SUBNET UP' "$softib_run/sm0/log") && "$@" && await sweeps_exceed "$before"
}

# fabric_move_lid HOST LID: restarts OpenSM so that it gives a passive host another LID. No port
# sees an event or gets a notice. This does not wait for OpenSM.
fabric_move_lid() {
	local lid

	printf -v lid '0x%04x' "$2"
	sm_stop 0
	sed -i "s/^\($(host_guid "$1")\) .*/\1 $lid $lid/" "$softib_run/sm0/guid2lid" &&
		sm_start 0 no_clients_rereg=TRUE "${sm_options[@]}"
}

#
# ferryd
#

# make_keys: writes $fabric/key.pem and $fabric/public.pem, as the manual says.
make_keys() {
	openssl genpkey -algorithm ed25519 -out "$fabric/key.pem" &&
		openssl pkey -in "$fabric/key.pem" -pubout -out "$fabric/public.pem"
}

# collector_table NAME DEVICE [LINE...]: prints a collector that writes to $fabric/NAME.
collector_table() {
	printf '%s\n' '[collector]' "key = '$fabric/key.pem'" "directory = '$fabric/$1'" \
		"device = '$2'" "${@:3}"
}

# policy_table: prints what a collector has to know of the QoS policy.
policy_table() { cat "$fabric/declaration"; }

# provider_table MIRRORS [LINE...]: prints the node's provider. MIRRORS is the inside of a list.
provider_table() {
	printf '%s\n' '[[provider]]' 'type = "snapshots"' 'device = "softib1"' "mirrors = [$1]" \
		"public-key = '$fabric/public.pem'" "cache-dir = '$fabric/cache'" "${@:2}"
}

# collector_start NAME CA [LINE...]: starts a ferryd that only collects, and does not wait for it.
# A kernel has one resolver for each namespace, so this ferryd gets its own, and no notices. That
# leaves the node's ports unsubscribed, as on a large fabric.
collector_start() {
	local run=$fabric/$1.run

	mkdir -p "$run"
	{
		printf '%s\n' "ibacm-dir = '$TMP'" "settings.sa_notices = '$(ferry get sa_notices)'"
		collector_table "$1" "softib$2" "${@:3}"
	} >"$run/toml"
	[ -e "/run/netns/$1" ] || { add_netns "$1" && ip -n "$1" link add rdma type veth; } || return
	: >"$run/log"
	nsenter "--net=/run/netns/$1" ferryd --config "$run/toml" --socket-dir "$run" >>"$run/log" 2>&1 &
	collector_pid[$1]=$!
	defer stop_process $!
}

# collector_logged NAME REGEX: that collector's log matches.
collector_logged() { matches "$(<"$fabric/$1.run/log")" "$2"; }

# collector_counter NAME COUNTER: prints one of that collector's counters.
collector_counter() { FERRYD_SOCKET_DIR=$fabric/$1.run counter "$2" --daemon; }

# oracle [--kernel-only]: waits until nodes get the SA's answers, and prints their number and digest.
oracle() { python3 -BS "$SELFTESTS/fabric/oracle.py" "$ferryd_config" "$fabric_hosts" "$@"; }

# node_resolves HOST [OPTION...]: prints the node's path to a passive host.
node_resolves() { ferry resolve --dev softib1 "$(host_gid "$1")" "${@:2}"; }

# node_asks_sa COUNT COMMAND...: the command succeeds, and softib1 sends that many path requests.
node_asks_sa() {
	local before

	before=$(sa_count 1) && "${@:2}" && equal "requests=$(($(sa_count 1) - before))" "requests=$1"
}

#
# nginx
#

listens_on() { : <>"/dev/tcp/127.0.0.1/$1"; } 2>/dev/null

# nginx_start NAME origin|cache PORT SED-SCRIPT: starts nginx on 127.0.0.1 as one process, with one of
# the shipped files as the script has changed it. It logs requests to $fabric/NAME.nginx/requests.
nginx_start() {
	local dir=$fabric/$1.nginx kind

	mkdir -p "$dir"
	{
		echo "daemon off; master_process off; user root; pid $dir/pid;"
		echo 'events { worker_connections 4096; } http {'
		for kind in client_body proxy fastcgi uwsgi scgi; do echo "${kind}_temp_path $dir/$kind;"; done
		sed -e "$4" -e "s/listen 8470/listen 127.0.0.1:$3/; s|/var/lib/nginx|$dir|" \
			-e "s|access_log off|access_log $dir/requests|; s|192.0.2.0/28|127.0.0.1|" \
			"$SELFTESTS/../rust/user/ferryd/dist/nginx-$2.conf"
		echo '}'
	} >"$dir/conf"
	nginx -e "$dir/errors" -c "$dir/conf" &
	nginx_pid[$1]=$!
	defer stop_process $!
	await listens_on "$3"
}

# cache_start NAME PORT UPSTREAM-PORT [SED-SCRIPT]: starts a cache in front of that port.
cache_start() { nginx_start "$1" cache "$2" "s/192.0.2.[12]:8470/127.0.0.1:$3/; ${4:-}"; }

# tiers_up: serves the collectors `primary` and `standby` on port 8470, through a cache called tier1
# on 8471, and through one called tier2 on 8472.
tiers_up() {
	ip link set lo up &&
		nginx_start origin origin 8470 "s|/\([a-z]*\)/ { alias [^;]*|/\1/ { alias $fabric/\1/|" &&
		cache_start tier1 8471 8470 && cache_start tier2 8472 8471
}
