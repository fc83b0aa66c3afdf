# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Steps that channels with any flags and any form of memory have to pass.

# Around a frame, and the most that is copied into frames.
small_edges=1,4095-4097,16383-16385

# counted NAME: prints that counter of `ferry stats`.
counted() { ferry stats | awk -v name="$1" '$1 == name { print $2 }'; }

# carries CHANNEL SIZES [MEMORY...]: bulk data of those sizes, in requests and in their replies.
carries() {
	ulp start "$1" kind=request len=8,4096,0 "bulk=$2" "reply_room=$2" parallel=3 "${@:3}"
	audit_whole "$1"
}

# lends CHANNEL [MEMORY...]: a region is read, and written but for its ends.
lends() {
	region "$1.0" size=40000 seed=1 "${@:2}"
	ulp start "$1" kind=read "key=$key" seed=1 bulk=40000 "${@:2}"
	ulp_wait "$1" idle=1
	end_run "$1" kind=write "key=$key" seed=2 offset=999 bulk=39000 "${@:2}"
	ulp "verify $1.0 seed=1 len=999; verify $1.0 seed=2 offset=999 len=39000"
	ulp "verify $1.0 seed=1 offset=39999; revoke $1.0"
}

# outlives_lane CHANNEL [MEMORY...]: its lane is replaced while bulk data moves both ways.
outlives_lane() {
	local lanes

	lanes=$(counted lanes_started)
	ulp "set $1.0 on=get_buffer do=reconnect every=5"
	ulp start "$1.0" kind=mixed len=8-300 bulk=3000,0,20000 count=8 "${@:2}"
	ulp start "$1" kind=request len=8 bulk=40000,5000 reply_room=5000,40000,0 count=8 "${@:2}"
	audit_whole "$1"
	ulp set "$1.0" on=nothing
	holds "$(counted lanes_started) > $lanes"
}

# keeps_contracts CHANNEL-ARGUMENTS [MEMORY...]: the service has the arguments too.
keeps_contracts() {
	# shellcheck disable=SC2086
	channel c $1 "${@:2}"
	ulp start c.0 from=hardirq len=4-40,4096
	carries c "$small_edges,70000" "${@:2}"
	lends c "${@:2}"
	outlives_lane c "${@:2}"
}

# pinned NAME CPU [ARGUMENT...]: as `channel`, for one that belongs to that CPU.
pinned() {
	ulp "listen $1 client=$b ${*:3}; connect $1 client=$a to=${address[$b]} cpu=$2 ${*:3}"
	channel_wait "$1"
}
