# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Runs in each guest of a pair, with the last byte of its addresses as the argument. It
# runs each line from the serial port, and answers with the output and the status.

# shellcheck source=selftests/lib.sh
. "${BASH_SOURCE[0]%/*}/../../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

# module_from DIRECTORY NAME: with no directory, this tree's. That has loaded what the others need.
module_from() { if [ -n "$1" ]; then insmod "$1/$2.ko"; else modprobe "$2"; fi; }

# modules_load [DIRECTORY-OF-FERRY DIRECTORY-OF-THE-ULP]
modules_load() { module_from "${1:-}" rdma_ferry && module_from "${2:-}" ferry_check; }

modules_remove() { remove_module ferry_check && remove_module rdma_ferry; }

# The load takes all the CPU that it is left.
renice -n -20 $$ >/dev/null
must modprobe virtio_net
for n in 0 1; do
	must link_up '' "eth$n" "10.0.$n.$1/24"
	must add_rdma '' rxe "rxe$n" "eth$n"
done
must modules_load

exec {line}<>/dev/ttyS1
must stty raw -echo <&"$line"
echo "status 0" >&"$line"
while read -r -u "$line" command && [ "$command" != end ]; do
	eval "$command" >"$TMP/output" 2>&1 </dev/null
	status=$?
	mapfile -t output <"$TMP/output"
	((${#output[@]} == 0)) || printf '> %s\n' "${output[@]}" >&"$line"
	echo "status $status" >&"$line"
done
check "the modules unload" modules_remove
