// SPDX-License-Identifier: GPL-2.0

//! DMA mappings that never bounce (DMA_ATTR_REQUIRE_COHERENT)

#include <linux/dma-mapping.h>

unsigned long probe = DMA_ATTR_REQUIRE_COHERENT;
