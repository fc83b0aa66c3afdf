// SPDX-License-Identifier: GPL-2.0

#include <linux/types.h>

struct kvfree_rcu_head probe;
