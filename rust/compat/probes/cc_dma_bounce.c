// SPDX-License-Identifier: GPL-2.0

#include <rdma/ib_verbs.h>

struct ib_device probe = { .cc_dma_bounce = 1 };
