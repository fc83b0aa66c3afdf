// SPDX-License-Identifier: GPL-2.0
/*
 * Protection domains, MRs, and all access to memory through a key. The adapters have no IOMMU, so a
 * DMA address is a physical address.
 */
#include <linux/delay.h>
#include <linux/io.h>
#include <linux/slab.h>

#include "verbs.h"

/* A key is the MR's index, above a byte that the MR's owner chooses. */
#define SOFTIB_KEY_SHIFT	8
#define SOFTIB_MAX_INDEX	0xffffff
#define SOFTIB_HIP08_PAGES	512
#define SOFTIB_ACCESS_REMOTE	(IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)

struct softib_pd {
	struct ib_pd ibpd;
};

struct softib_mr {
	struct ib_mr ibmr;
	const struct ib_pd *pd;
	u32 index;
	struct rcu_head rcu;
	/* Guards the rest. A DMA MR, which covers all memory, never changes and needs no lock. */
	spinlock_t lock;
	bool valid;
	struct softib_registration reg;
	u32 max_pages;			/* 0 for a DMA MR */
	u32 num_staged;
	u64 *staged;			/* by ib_map_mr_sg(), for the next registration */
	u64 pages[];
};

#define to_mr(p)	container_of(p, struct softib_mr, ibmr)

/* One table for all CAs, so that no key is good on another adapter by luck. */
static DEFINE_XARRAY_FLAGS(mrs, XA_FLAGS_ALLOC1 | XA_FLAGS_LOCK_IRQ);
static u32 next_index;

/* Call with interrupts off, which makes the caller an RCU reader and so keeps the MR. */
static struct softib_mr *softib_mr_find(const struct ib_pd *pd, u32 key)
{
	struct softib_mr *mr;

	if (key == pd->local_dma_lkey)
		return to_mr(pd->__internal_mr);

	mr = xa_load(&mrs, key >> SOFTIB_KEY_SHIFT);
	return mr && mr->pd == pd ? mr : NULL;
}

static bool softib_is_memory(u64 address, u32 length)
{
	return pfn_valid(PHYS_PFN(address)) && pfn_valid(PHYS_PFN(address + length - 1));
}

bool softib_mr_register(const struct ib_pd *pd, const struct softib_registration *reg)
{
	struct softib_mr *mr = softib_mr_find(pd, reg->key);
	u64 mapped;
	u32 i;

	if (!mr || ib_check_mr_access(pd->device, reg->access))
		return false;

	guard(spinlock)(&mr->lock);
	if (mr->valid)
		return false;

	/* A real adapter might not refuse this, but silently use another page size. */
	if (!is_power_of_2(reg->page_size) || !(reg->page_size & pd->device->attrs.page_size_cap))
		return false;

	mapped = (u64)mr->num_staged * reg->page_size;
	if (reg->length > mapped || (reg->iova & (reg->page_size - 1)) > mapped - reg->length)
		return false;
	for (i = 0; i < mr->num_staged; i++) {
		if (!softib_is_memory(mr->staged[i], reg->page_size))
			return false;
		mr->pages[i] = mr->staged[i];
	}
	mr->reg = *reg;
	mr->valid = true;
	return true;
}

/* As the specification allows, the MR may be invalid already. */
bool softib_mr_invalidate(const struct ib_pd *pd, u32 key, bool remote)
{
	struct softib_mr *mr = softib_mr_find(pd, key);

	if (!mr || !mr->max_pages)
		return false;

	guard(spinlock)(&mr->lock);
	if (mr->reg.key != key || (remote && !(mr->reg.access & SOFTIB_ACCESS_REMOTE)))
		return false;

	mr->valid = false;
	return true;
}

static bool softib_mr_covers(const struct softib_mr *mr, const struct ib_sge *sge)
{
	return mr->valid && mr->reg.key == sge->lkey && sge->addr >= mr->reg.iova &&
	       sge->length <= mr->reg.length &&
	       sge->addr - mr->reg.iova <= mr->reg.length - sge->length;
}

/* This takes no lock, so softib_copy() looks at the key and the bounds again. */
static bool softib_sge_allows(const struct ib_pd *pd, const struct ib_sge *sge, int access)
{
	const struct softib_mr *mr = softib_mr_find(pd, sge->lkey);

	if (!mr || (access & ~mr->reg.access))
		return false;
	if (!mr->max_pages)
		return mr->reg.key == sge->lkey && softib_is_memory(sge->addr, sge->length);
	return softib_mr_covers(mr, sge);
}

/* @access is 0 for a local read. The key of an empty element does not matter. */
bool softib_buffer_allows(const struct softib_buffer *buffer, int access)
{
	int i;

	for (i = 0; i < buffer->num_sge; i++)
		if (buffer->sge[i].length &&
		    !softib_sge_allows(buffer->pd, &buffer->sge[i], access))
			return false;
	return true;
}

/* A position in a buffer: at @flat, or else @offset bytes into @sge of @mr. */
struct softib_cursor {
	void *flat;
	struct softib_mr *mr;
	const struct ib_sge *sge;
	u32 offset;
};

/* Finds the byte at @offset, and cuts @length to the end of its element. */
static __always_inline bool softib_seek(struct softib_cursor *cursor,
					const struct softib_buffer *buffer, u32 offset, u32 *length)
{
	const struct ib_sge *sge = buffer->sge;
	struct softib_mr *mr;

	if (buffer->flat) {
		*cursor = (struct softib_cursor){ .flat = buffer->flat + offset };
		return true;
	}

	for (; offset >= sge->length; sge++)
		offset -= sge->length;
	*length = min(*length, sge->length - offset);

	mr = softib_mr_find(buffer->pd, sge->lkey);
	if (!mr)
		return false;
	if (mr->max_pages)
		*cursor = (struct softib_cursor){ .mr = mr, .sge = sge, .offset = offset };
	else
		*cursor = (struct softib_cursor){ .flat = phys_to_virt(sge->addr + offset) };
	return true;
}

/* The address @skip bytes beyond @cursor. Cuts @length to what is contiguous there. */
static void *softib_cursor_at(const struct softib_cursor *cursor, u32 skip, u32 *length)
{
	const struct softib_mr *mr = cursor->mr;
	u32 size, within;
	u64 at;

	if (!mr)
		return cursor->flat + skip;

	size = mr->reg.page_size;
	at = cursor->sge->addr + cursor->offset + skip - round_down(mr->reg.iova, size);
	within = at & (size - 1);
	*length = min(*length, size - within);
	return phys_to_virt(mr->pages[at >> ilog2(size)]) + within;
}

/* Holds the MRs' locks, so that no byte moves after an invalidation has completed. */
static bool softib_copy_pages(const struct softib_cursor *to, const struct softib_cursor *from,
			      u32 length)
{
	struct softib_mr *first = min(to->mr, from->mr), *last = max(to->mr, from->mr);
	bool both = first && first != last, covered;
	u32 done, step;

	if (both)
		spin_lock(&first->lock);
	spin_lock_nested(&last->lock, SINGLE_DEPTH_NESTING);
	covered = (!to->mr || softib_mr_covers(to->mr, to->sge)) &&
		  (!from->mr || softib_mr_covers(from->mr, from->sge));
	for (done = 0; covered && done < length; done += step) {
		void *source, *target;

		step = length - done;
		source = softib_cursor_at(from, done, &step);
		target = softib_cursor_at(to, done, &step);
		memcpy(target, source, step);
	}
	spin_unlock(&last->lock);
	if (both)
		spin_unlock(&first->lock);
	return covered;
}

/*
 * Both buffers must be long enough, and have passed softib_buffer_allows().
 * Returns false if another CPU has taken a key away since then.
 */
bool softib_copy(const struct softib_buffer *to, u32 to_offset,
		 const struct softib_buffer *from, u32 from_offset, u32 length)
{
	u32 done, step;

	for (done = 0; done < length; done += step) {
		struct softib_cursor source, target;

		step = length - done;
		if (!softib_seek(&source, from, from_offset + done, &step) ||
		    !softib_seek(&target, to, to_offset + done, &step))
			return false;
		if (!source.mr && !target.mr)
			memcpy(target.flat, source.flat, step);
		else if (!softib_copy_pages(&target, &source, step))
			return false;
	}
	return true;
}

static bool softib_mr_counts(struct ib_device *ibdev, u32 max_pages)
{
	return max_pages || to_profile(ibdev)->counts_dma_mrs;
}

static struct ib_mr *softib_mr_new(struct ib_pd *pd, u32 max_pages, int access)
{
	struct softib_mr *mr = kvzalloc(struct_size(mr, pages, 2 * max_pages), GFP_KERNEL);
	int err;

	if (!mr)
		return ERR_PTR(-ENOMEM);

	/* The index is only reserved here, so that no lookup finds a half-initialised MR. */
	err = xa_alloc_cyclic_irq(&mrs, &mr->index, NULL, XA_LIMIT(1, SOFTIB_MAX_INDEX),
				  &next_index, GFP_KERNEL);
	if (err < 0) {
		kvfree(mr);
		return ERR_PTR(err);
	}

	spin_lock_init(&mr->lock);
	mr->pd = pd;
	mr->max_pages = max_pages;
	mr->staged = mr->pages + max_pages;
	mr->valid = !max_pages;
	mr->reg.access = access;
	mr->reg.key = mr->index << SOFTIB_KEY_SHIFT;
	mr->ibmr.lkey = mr->reg.key;
	mr->ibmr.rkey = mr->reg.key;

	xa_store_irq(&mrs, mr->index, mr, GFP_NOWAIT);
	return &mr->ibmr;
}

static struct ib_mr *softib_mr_create(struct ib_pd *pd, u32 max_pages, int access)
{
	bool counts = softib_mr_counts(pd->device, max_pages);
	int err = counts ? softib_resource_take(pd->device, SOFTIB_MRS) : 0;
	struct ib_mr *ibmr;

	if (err)
		return ERR_PTR(err);

	ibmr = softib_mr_new(pd, max_pages, access);
	if (IS_ERR(ibmr) && counts)
		softib_resource_return(pd->device, SOFTIB_MRS);
	return ibmr;
}

/* ib_core gives each PD one of these, whose key is its local_dma_lkey. */
static struct ib_mr *softib_get_dma_mr(struct ib_pd *pd, int access)
{
	return softib_mr_create(pd, 0, access);
}

static struct ib_mr *softib_alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 max_pages)
{
	u32 limit = to_profile(pd->device)->max_fast_reg_page_list_len;
	struct softib_ca *ca = to_ca(pd->device);
	u32 sleep_ms = READ_ONCE(ca->alloc_mr_ms);

	if (type != IB_MR_TYPE_MEM_REG)
		return ERR_PTR(-EOPNOTSUPP);
	/* HIP08 reports a limit of 0, yet allocates MRs, which it then refuses to register. */
	if (!max_pages || max_pages > (limit ?: SOFTIB_HIP08_PAGES))
		return ERR_PTR(-EINVAL);

	softib_count(ca, SOFTIB_MR_ALLOCS, 1);
	if (sleep_ms)
		fsleep((unsigned long)sleep_ms * USEC_PER_MSEC);
	return softib_mr_create(pd, max_pages, 0);
}

void softib_stall_dereg(struct softib_ca *ca, bool stall)
{
	WRITE_ONCE(ca->stall_dereg, stall);
	wake_up_all(&ca->dereg_wait);
}

static void softib_mr_free(struct rcu_head *rcu)
{
	kvfree(container_of(rcu, struct softib_mr, rcu));
}

static int softib_dereg_mr(struct ib_mr *ibmr, struct ib_udata *udata)
{
	struct softib_ca *ca = to_ca(ibmr->device);
	struct softib_mr *mr = to_mr(ibmr);

	scoped_guard(spinlock_irqsave, &softib_lock)
		ca->stalled_deregs += ca->stall_dereg;
	wait_event(ca->dereg_wait, !READ_ONCE(ca->stall_dereg));

	xa_erase_irq(&mrs, mr->index);
	/* Waits for a copy in progress. A CPU that has found the MR can no longer register it. */
	scoped_guard(spinlock_irqsave, &mr->lock) {
		mr->valid = false;
		mr->num_staged = 0;
	}
	if (softib_mr_counts(ibmr->device, mr->max_pages))
		softib_resource_return(ibmr->device, SOFTIB_MRS);
	call_rcu(&mr->rcu, softib_mr_free);
	return 0;
}

static int softib_stage_page(struct ib_mr *ibmr, u64 address)
{
	struct softib_mr *mr = to_mr(ibmr);

	if (mr->num_staged == mr->max_pages)
		return -ENOMEM;

	mr->staged[mr->num_staged++] = address;
	return 0;
}

static int softib_map_mr_sg(struct ib_mr *ibmr, struct scatterlist *sg, int nents,
			    unsigned int *offset)
{
	guard(spinlock_irqsave)(&to_mr(ibmr)->lock);
	to_mr(ibmr)->num_staged = 0;
	return ib_sg_to_pages(ibmr, sg, nents, offset, softib_stage_page);
}

/* Kernel clients skip a device that lacks this verb. */
static struct ib_mr *softib_reg_user_mr(struct ib_pd *pd, u64 start, u64 length,
					u64 iova, int access,
					struct ib_dmah *dmah,
					struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static int softib_alloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	return softib_resource_take(pd->device, SOFTIB_PDS);
}

static int softib_dealloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	softib_resource_return(pd->device, SOFTIB_PDS);
	return 0;
}

const struct ib_device_ops softib_mr_ops = {
	.alloc_mr = softib_alloc_mr,
	.alloc_pd = softib_alloc_pd,
	.dealloc_pd = softib_dealloc_pd,
	.dereg_mr = softib_dereg_mr,
	.get_dma_mr = softib_get_dma_mr,
	.map_mr_sg = softib_map_mr_sg,
	.reg_user_mr = softib_reg_user_mr,

	INIT_RDMA_OBJ_SIZE(ib_pd, softib_pd, ibpd),
};
