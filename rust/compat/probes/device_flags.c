// SPDX-License-Identifier: GPL-2.0

#include <linux/device.h>

void (*probe)(struct device *dev, bool value) = dev_assign_dma_coherent;
