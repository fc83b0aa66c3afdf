// SPDX-License-Identifier: GPL-2.0
/* Gives each adapter a device for DMA mappings, and implements the control fail_map_sg. */
#include <linux/dma-map-ops.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/swiotlb.h>

#include "softib.h"

static bool coherent = true;
module_param(coherent, bool, 0444);
MODULE_PARM_DESC(coherent, "Tell the DMA API that the adapters are coherent (default true)");

/* Gives the adapter the real DMA API, so that a missing mapping shows. */
int softib_dma_init(struct softib_ca *ca, unsigned int index)
{
	const struct platform_device_info info = {
		.name = "softib_dma",
		.id = index,
		.dma_mask = DMA_BIT_MASK(64),
	};
	struct platform_device *dma = platform_device_register_full(&info);

	if (IS_ERR(dma))
		return PTR_ERR(dma);

	dev_assign_dma_coherent(&dma->dev, coherent);
	dma_set_max_seg_size(&dma->dev, UINT_MAX);
	platform_set_drvdata(dma, ca);
	ca->dma = dma;
	return 0;
}

void softib_dma_exit(struct softib_ca *ca)
{
	platform_device_unregister(ca->dma);
}

static dma_addr_t softib_map_phys(struct device *dev, phys_addr_t phys, size_t size,
				  enum dma_data_direction direction, unsigned long attrs)
{
	return phys;
}

static int softib_map_sg(struct device *dev, struct scatterlist *sg, int nents,
			 enum dma_data_direction direction, unsigned long attrs)
{
	const struct softib_ca *ca = dev_get_drvdata(dev);

	return -READ_ONCE(ca->map_sg_errno);
}

/* A direct mapping has no state, so it may be made with these operations and undone without. */
static const struct dma_map_ops softib_failing_ops = {
	.map_phys = softib_map_phys,
	.map_sg = softib_map_sg,
};

int softib_dma_errno(struct softib_ca *ca)
{
	return get_dma_ops(&ca->dma->dev) == &softib_failing_ops ? ca->map_sg_errno : 0;
}

/* Makes each mapping of a scatterlist fail with @errno. 0 makes mappings work again. */
int softib_dma_fail(struct softib_ca *ca, u64 errno)
{
	struct device *dev = &ca->dma->dev;

	if (!errno) {
		set_dma_ops(dev, NULL);
		return 0;
	}
	/* The DMA API warns of any other errno. */
	if (errno != EINVAL && errno != ENOMEM && errno != EIO && errno != EREMOTEIO)
		return -EINVAL;
	if (!IS_ENABLED(CONFIG_ARCH_HAS_DMA_OPS) || is_swiotlb_force_bounce(dev))
		return -EOPNOTSUPP;

	/* A CPU that finds the new operations must find the error too. */
	smp_store_mb(ca->map_sg_errno, errno);
	set_dma_ops(dev, &softib_failing_ops);
	return 0;
}
