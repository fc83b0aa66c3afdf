# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Every script that runs on the host sources this file first. It sets the shell's options, and
# brings in the files below.

set -euo pipefail
shopt -s extglob

# shellcheck source=scripts/lib/common.sh
. "${BASH_SOURCE[0]%/*}/common.sh"
# shellcheck source=scripts/lib/port.sh
. "$top/scripts/lib/port.sh"
# shellcheck source=scripts/lib/cache.sh
. "$top/scripts/lib/cache.sh"
# shellcheck source=scripts/lib/root.sh
. "$top/scripts/lib/root.sh"
# shellcheck source=scripts/lib/linux.sh
. "$top/scripts/lib/linux.sh"
# shellcheck source=scripts/lib/kernels.sh
. "$top/scripts/lib/kernels.sh"
