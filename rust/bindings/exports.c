// SPDX-License-Identifier: GPL-2.0
/*
 * The functions of <rdma/ferry.h>. rust/capi/ defines them.
 */
#include <linux/export.h>
#include <rdma/ferry.h>

