// SPDX-License-Identifier: GPL-2.0
/*
 * Functions for the inlines and macros that Rust cannot call, and bindgen's
 * input. ferry_helper_foo() becomes bindings::foo(), and FERRY_HELPER_FOO
 * becomes bindings::FOO.
 */
#include "bindings.h"

/* Only Rust calls these, so no header declares them. */
__diag_push();
__diag_ignore_all("-Wmissing-prototypes", "Declared by bindgen");
__diag_ignore_all("-Wmissing-declarations", "Declared by bindgen");

#include "helpers/os.c"
#include "helpers/cgroup.c"
#include "helpers/cpu.c"
#include "helpers/crypto.c"
#include "helpers/rcu_map.c"
#include "helpers/interface.c"
#include "helpers/net.c"
#include "helpers/netlink.c"
#include "helpers/device.c"
#include "helpers/verbs.c"
#include "helpers/trace_msg.c"
#include "helpers/trace_path.c"

__diag_pop();
