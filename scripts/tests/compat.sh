#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that scripts/compat allows and records additions to Ferry's interfaces, and that it names
# each kind of change that would break a user and then records nothing.
# Set-up: an edited copy of the headers, the netlink spec, the settings and the wire format.
#
# kernels: stock

# shellcheck source=scripts/tests/lib.sh
. "$(dirname "$0")/lib.sh"

header=include/rdma/ferry_msg.h
spec=Documentation/netlink/specs/ferry.yaml
wire=Documentation/protocol-v2.txt
expected=()

# edit FILE SED-SCRIPT: edits the file, and ends the test if nothing changes.
edit() { must cp "$1" "$TMP/before" && must sed -Ei "$2" "$1" && must not cmp -s "$1" "$TMP/before"; }

# breaks TITLE FILE SED-SCRIPT REGEX: makes a breaking edit, and records the message to expect. One
# run of scripts/compat then has to report all of them.
breaks() { edit "$2" "$3" && expected+=("$1" "$4"); }

mkdir "$TMP/tree" && cd "$TMP/tree" || exit
must cp -r "$top"/{include,Documentation} .
must env -C "$top" cp --parents rust/{rdma_ferry,settings,stats}.rs rust/bindings/exports.c "$PWD"

edit $header 's/^#define FERRY_INLINE_MAX.*/&\n#define FERRY_ADDED 1\nint ferry_added(void);/'
edit $header '/^struct ferry_op \{/,/^\};/ { s/u32 reserved;/u32 used;/; s/^\};/\tu64 appended;\n\tu8 last;\n&/ }'
edit $header 's/const void \*data, size_t len/const void *renamed, size_t len/'
edit $spec 's/entries: \[infiniband, roce, iwarp\]/entries: [infiniband, roce, iwarp, added]/'
edit $spec 's/^mcast-groups:/    -\n      name: added\n      attribute-set: port\n      do: {}\n&/'
edit rust/settings.rs 's/(SA_MAX_IN_FLIGHT = .*\.\.=)([0-9]+)/\1\20/'
cp $wire Documentation/protocol-v99.txt
run "$top/scripts/compat" --record .
check "additions pass" ended_with 0 'Recorded [1-9]'
cp -r Documentation/abi "$TMP/recorded"

breaks "the loss of a recorded addition" $header '/ferry_added/d' 'function ferry_added is gone'
breaks "a parameter's type" $header 's/renamed, size_t len/data, u16 len/' 'function ferry_send was'
breaks "a callback's type" $header 's/void \*context, u64 bits/void *context, u32 bits/' \
	'ferry_channel_ops.signal was'
breaks "the order of members" $header \
	's/^\tu32 reply_size;/\tu32 reply_len;/; t; s/^\tu32 reply_len;/\tu32 reply_size;/' 'ferry_op.reply_size was'
breaks "a member in padding" $header 's/u8 last;/&\n\tu8 hidden;/' 'ferry_op.hidden is in bytes'
breaks "the growth of a structure with no size" include/rdma/ferry_path.h \
	'/^struct ferry_dest \{/,/^\};/ s/^\};/\tu64 more;\n&/' 'struct ferry_dest was 24'
breaks "a macro" $header 's/(define FERRY_REGION_READ\s+)0x1/\10x4/' 'FERRY_REGION_READ was 1'
breaks "an enumerator" $header 's/^\tFERRY_UNKNOWN,/\tFERRY_FIRST,\n&/' 'FERRY_UNKNOWN was 2'
breaks "an export" rust/bindings/exports.c '/ferry_resume/d' 'symbol ferry_resume is gone'
breaks "an attribute's number" $spec 's/^        name: lmc/        name: first\n        type: u8\n      -\n&/' \
	'attribute port.lmc was'
breaks "an attribute's type" $spec '/name: node-guid/,+1 s/u64/u32/' 'attribute port.node-guid was'
breaks "an attribute of a reply" $spec '/^ +- sa-silent$/d' 'port-get dump reply sa-silent is gone'
breaks "a command's permission" $spec 's/^      name: port-get/&\n      flags: [admin-perm]/' \
	'operation port-get was'
breaks "a command's number" $spec 's/^      name: added/&\n      value: 200/' 'operation added was'
breaks "a module parameter" rust/rdma_ferry.rs 's/responder: bool/answer: bool/' 'parameter responder is gone'
breaks "a setting's range" rust/settings.rs 's/(SA_MAX_IN_FLIGHT = .*\.\.=)[0-9]+/\164/' \
	'sa_max_in_flight maximum was'
breaks "a counter" rust/stats.rs '/PATH_HITS:/d' 'counter path_hits is gone'
breaks "a byte of a frame" $wire '0,/^ +00 / s/^( +)00 /\101 /' 'protocol-v2 step [0-9]+ was'

run "$top/scripts/compat" --record .
for ((i = 0; i < ${#expected[@]}; i += 2)); do
	check "caught: ${expected[i]}" ended_with 1 "${expected[i + 1]}"
done
check "and records nothing over a break" diff -r "$TMP/recorded" Documentation/abi
