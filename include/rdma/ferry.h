/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Ferry: cached paths and reliable messages for RDMA users in the kernel.
 */
#ifndef _RDMA_FERRY_H
#define _RDMA_FERRY_H

#include <rdma/ferry_path.h>
#include <rdma/ferry_msg.h>

#endif /* _RDMA_FERRY_H */
