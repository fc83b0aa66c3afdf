// SPDX-License-Identifier: GPL-2.0

#include <linux/scatterlist.h>
#include <rdma/ib_verbs.h>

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

/* Returns the number of DMA segments, or the error of dma_map_sgtable(). */
int ferry_helper_ib_dma_map_list(struct ib_device *device, struct scatterlist *sgl, int nents,
				 enum dma_data_direction direction, bool coherent)
{
	struct sg_table table = { .sgl = sgl, .orig_nents = nents };

	/*
	 * The DMA API does not know of a confidential guest's untrusted devices,
	 * and it warns if it is forbidden to bounce a page that is out of reach.
	 */
	if (coherent && !ib_uses_virt_dma(device) &&
	    (device->cc_dma_bounce || dma_addressing_limited(device->dma_device)))
		return -EOPNOTSUPP;

	return ib_dma_map_sgtable_attrs(device, &table, direction,
					coherent ? DMA_ATTR_REQUIRE_COHERENT : 0) ?: table.nents;
}

void ferry_helper_ib_dma_unmap_list(struct ib_device *device, struct scatterlist *sgl, int nents,
				    enum dma_data_direction direction, bool coherent)
{
	ib_dma_unmap_sg_attrs(device, sgl, nents, direction,
			      coherent ? DMA_ATTR_REQUIRE_COHERENT : 0);
}

unsigned int ferry_helper_ib_dma_max_seg_size(struct ib_device *device)
{
	if (ib_uses_virt_dma(device))
		return UINT_MAX;
	return min_t(size_t, ib_dma_max_seg_size(device),
		     dma_max_mapping_size(device->dma_device));
}

struct scatterlist *ferry_helper_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

/* Makes @to describe @len bytes of @from, starting @skip bytes in. */
void ferry_helper_sg_set_part(struct scatterlist *to, struct scatterlist *from, u32 skip, u32 len)
{
	size_t start = (size_t)from->offset + skip;

	sg_set_page(to, sg_page(from) + start / PAGE_SIZE, len, start % PAGE_SIZE);
}

void ferry_helper_sg_set_page(struct scatterlist *sg, struct page *page, u32 len, u32 offset)
{
	sg_set_page(sg, page, len, offset);
}

void ferry_helper_sg_mark_end(struct scatterlist *sg)
{
	sg_mark_end(sg);
}

u64 ferry_helper_sg_dma_address(const struct scatterlist *sg)
{
	return sg_dma_address(sg);
}

u32 ferry_helper_sg_dma_len(const struct scatterlist *sg)
{
	return sg_dma_len(sg);
}
