/* SPDX-License-Identifier: GPL-2.0 */
/*
 * iommu_dma_map_sg() of Linux 7.0 gives each segment of PCI peer-to-peer memory the length of the
 * list's first entry, so a device would miss bytes or overrun them. No probe can see that from the
 * headers. The repair changes nothing on a later kernel, so it runs on all.
 */

#ifndef FERRY_BUS_LENGTHS_H
#define FERRY_BUS_LENGTHS_H

#include <linux/scatterlist.h>

/* A bus address stands for one entry of the mapped @table, and any other segment for one or more. */
static inline void ferry_mend_bus_lengths(struct sg_table *table)
{
	struct scatterlist *entry = table->sgl, *segment;
	unsigned int i, len;

	if (!IS_ENABLED(CONFIG_NEED_SG_DMA_FLAGS) || table->orig_nents == 1)
		return;

	for_each_sgtable_dma_sg(table, segment, i) {
		if (entry && sg_dma_is_bus_address(segment))
			sg_dma_len(segment) = entry->length;
		for (len = 0; entry && len < sg_dma_len(segment); entry = sg_next(entry))
			len += entry->length;
	}
}

#endif
