// SPDX-License-Identifier: GPL-2.0

#include <linux/scatterlist.h>
#include <rdma/ib_verbs.h>

#include "../../compat/bus_lengths.h"

struct ib_pd *ferry_helper_ib_alloc_pd(struct ib_device *device)
{
	return ib_alloc_pd(device, 0);
}

void ferry_helper_ib_dealloc_pd(struct ib_pd *pd)
{
	ib_dealloc_pd(pd);
}

struct ib_cq *ferry_helper_ib_create_cq(struct ib_device *device,
					ib_comp_handler on_completion,
					void (*on_event)(struct ib_event *, void *),
					void *context,
					const struct ib_cq_init_attr *attr)
{
	return ib_create_cq(device, on_completion, on_event, context, attr);
}

void ferry_helper_ib_destroy_cq(struct ib_cq *cq)
{
	ib_destroy_cq(cq);
}

int ferry_helper_ib_poll_cq(struct ib_cq *cq, int count, struct ib_wc *wc)
{
	return ib_poll_cq(cq, count, wc);
}

int ferry_helper_ib_req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return ib_req_notify_cq(cq, flags);
}

int ferry_helper_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	return ib_post_send(qp, wr, NULL);
}

int ferry_helper_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr)
{
	return ib_post_recv(qp, wr, NULL);
}

int ferry_helper_ib_dereg_mr(struct ib_mr *mr)
{
	return ib_dereg_mr(mr);
}

void ferry_helper_ib_update_fast_reg_key(struct ib_mr *mr, u8 key)
{
	ib_update_fast_reg_key(mr, key);
}

u64 ferry_helper_ib_dma_map_single(struct ib_device *device, void *data, size_t len,
				   enum dma_data_direction direction)
{
	return ib_dma_map_single(device, data, len, direction);
}

int ferry_helper_ib_dma_mapping_error(struct ib_device *device, u64 addr)
{
	return ib_dma_mapping_error(device, addr);
}

void ferry_helper_ib_dma_unmap_single(struct ib_device *device, u64 addr, size_t len,
				      enum dma_data_direction direction)
{
	ib_dma_unmap_single(device, addr, len, direction);
}

void ferry_helper_ib_dma_sync_single_for_cpu(struct ib_device *device, u64 addr, size_t len,
					     enum dma_data_direction direction)
{
	ib_dma_sync_single_for_cpu(device, addr, len, direction);
}

void ferry_helper_ib_dma_sync_single_for_device(struct ib_device *device, u64 addr, size_t len,
						enum dma_data_direction direction)
{
	ib_dma_sync_single_for_device(device, addr, len, direction);
}

bool ferry_helper_ib_dma_need_sync(struct ib_device *device, u64 addr)
{
	return !ib_uses_virt_dma(device) && dma_need_sync(device->dma_device, addr);
}

/*
 * Returns the number of DMA segments, or a negative errno. Unlike ib_dma_map_sg(), this tells a
 * lack of resources from a mapping that can never succeed.
 */
int ferry_helper_ib_dma_map_list(struct ib_device *device, struct scatterlist *sgl, int nents,
				 enum dma_data_direction direction, bool coherent)
{
	struct sg_table table = { .sgl = sgl, .orig_nents = nents };
	int err;

	/*
	 * @coherent forbids bounce buffers. Two cases are refused here: the DMA API does not know
	 * that a confidential guest bounces for an untrusted device, and it warns if it may not
	 * bounce a page that the device cannot address.
	 */
	if (coherent && !ib_uses_virt_dma(device) &&
	    (ferry_cc_dma_bounce(device) || dma_addressing_limited(device->dma_device)))
		return -EOPNOTSUPP;

	err = ib_dma_map_sgtable_attrs(device, &table, direction,
				       coherent ? DMA_ATTR_REQUIRE_COHERENT : 0);
	if (err)
		return err;
	ferry_mend_bus_lengths(&table);
	return table.nents;
}

void ferry_helper_ib_dma_unmap_list(struct ib_device *device, struct scatterlist *sgl, int nents,
				    enum dma_data_direction direction, bool coherent)
{
	ib_dma_unmap_sg_attrs(device, sgl, nents, direction,
			      coherent ? DMA_ATTR_REQUIRE_COHERENT : 0);
}

/* Also applies the limit on the size of one mapping, which swiotlb lowers. */
unsigned int ferry_helper_ib_dma_max_seg_size(struct ib_device *device)
{
	if (ib_uses_virt_dma(device))
		return UINT_MAX;
	return min_t(size_t, ib_dma_max_seg_size(device),
		     dma_max_mapping_size(device->dma_device));
}

unsigned int ferry_helper_ib_dma_line_mask(struct ib_device *device)
{
	if (ib_uses_virt_dma(device) || dev_is_dma_coherent(device->dma_device))
		return 0;
	return dma_get_cache_alignment() - 1;
}

struct scatterlist *ferry_helper_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

u64 ferry_helper_sg_phys(struct scatterlist *sg)
{
	return sg_phys(sg);
}

u64 ferry_helper_bvec_phys(const struct bio_vec *bvec)
{
	return bvec_phys(bvec);
}

/* Whether @address is a kernel address with a struct page. Any value may be passed. */
bool ferry_helper_address_has_page(const void *address)
{
	return is_vmalloc_or_module_addr(address) ? !!vmalloc_to_page(address) :
						    virt_addr_valid(address);
}

/* @address must have passed ferry_helper_address_has_page(), or be from kmalloc(). */
u64 ferry_helper_address_phys(const void *address)
{
	if (is_vmalloc_or_module_addr(address))
		return page_to_phys(vmalloc_to_page(address)) + offset_in_page(address);
	return virt_to_phys((void *)address);
}

void *ferry_helper_phys_to_virt(u64 phys)
{
	return phys_to_virt(phys);
}

bool ferry_helper_phys_is_device(u64 phys)
{
	return is_zone_device_page(phys_to_page(phys));
}

/* Whether one scatterlist entry may hold both the byte at @phys and the byte before it. */
bool ferry_helper_phys_may_join(u64 phys)
{
	return zone_device_pages_have_same_pgmap(phys_to_page(phys - 1), phys_to_page(phys));
}

void ferry_helper_sg_set_phys(struct scatterlist *sg, u64 phys, u32 len)
{
	sg_set_page(sg, phys_to_page(phys), len, offset_in_page(phys));
}

void ferry_helper_sg_set_page(struct scatterlist *sg, struct page *page, u32 len, u32 offset)
{
	sg_set_page(sg, page, len, offset);
}

void ferry_helper_sg_mark_end(struct scatterlist *sg)
{
	sg_mark_end(sg);
}

u32 ferry_helper_sg_dma_len(const struct scatterlist *sg)
{
	return sg_dma_len(sg);
}
