// SPDX-License-Identifier: GPL-2.0
/* Gives each adapter a device for DMA mappings, and implements the controls that spoil them. */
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
	int errno = READ_ONCE(ca->map_sg_errno), i;
	struct scatterlist *entry;

	if (errno)
		return -errno;

	/* What iommu_dma_map_sg() of Linux 7.0 makes of peer-to-peer memory. */
	for_each_sg(sg, entry, nents, i) {
		sg_dma_address(entry) = sg_phys(entry);
		sg_dma_len(entry) = sg->length;
		sg_dma_mark_bus_address(entry);
	}
	return nents;
}

/* A direct mapping has no state, so it may be made with these operations and undone without. */
static const struct dma_map_ops softib_failing_ops = {
	.map_phys = softib_map_phys,
	.map_sg = softib_map_sg,
};

static bool softib_dma_is_faulty(struct softib_ca *ca)
{
	return get_dma_ops(&ca->dma->dev) == &softib_failing_ops;
}

static int softib_dma_set_fault(struct softib_ca *ca, bool faulty, int errno)
{
	struct device *dev = &ca->dma->dev;

	if (!faulty) {
		set_dma_ops(dev, NULL);
		return 0;
	}
	if (!IS_ENABLED(CONFIG_ARCH_HAS_DMA_OPS) || is_swiotlb_force_bounce(dev))
		return -EOPNOTSUPP;

	/* A CPU that finds the new operations must find the error too. */
	smp_store_mb(ca->map_sg_errno, errno);
	set_dma_ops(dev, &softib_failing_ops);
	return 0;
}

int softib_dma_errno(struct softib_ca *ca)
{
	return softib_dma_is_faulty(ca) ? ca->map_sg_errno : 0;
}

/* Makes each mapping of a scatterlist fail with @errno. 0 makes mappings work again. */
int softib_dma_fail(struct softib_ca *ca, u64 errno)
{
	/* The DMA API warns of any other errno. */
	if (errno && errno != EINVAL && errno != ENOMEM && errno != EIO && errno != EREMOTEIO)
		return -EINVAL;
	return softib_dma_set_fault(ca, errno, errno);
}

bool softib_dma_has_bad_lengths(struct softib_ca *ca)
{
	return softib_dma_is_faulty(ca) && !ca->map_sg_errno;
}

int softib_dma_set_bad_lengths(struct softib_ca *ca, bool bad)
{
	if (bad && !IS_ENABLED(CONFIG_NEED_SG_DMA_FLAGS))
		return -EOPNOTSUPP;
	return softib_dma_set_fault(ca, bad, 0);
}
