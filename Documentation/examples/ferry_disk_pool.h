/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The disk server's pools of buffers. A pool is filled once, so that I/O
 * allocates nothing.
 */
#ifndef _FERRY_DISK_POOL_H
#define _FERRY_DISK_POOL_H

#include <linux/bvec.h>
#include <linux/scatterlist.h>
#include <linux/slab.h>
#include <linux/spinlock.h>

struct disk_pool {
	/* Guards @idle. Only process context takes it. */
	spinlock_t lock;
	struct disk_buffer *idle;
	u32 buffer_size;
};

struct disk_buffer {
	struct disk_buffer *next;
	struct disk_pool *pool;
	struct scatterlist *sgl;
	u32 nents;
	u32 order;
	/* The bio_vec array for a bio over the pages of @sgl. */
	struct bio_vec bvecs[];
};

/* Tries the highest page order first, since each segment costs Ferry and the device work. */
static inline struct disk_buffer *buffer_alloc(u32 size)
{
	for (int order = get_order(size); order >= 0; order--) {
		gfp_t gfp = GFP_KERNEL | (order ? __GFP_COMP | __GFP_NORETRY | __GFP_NOWARN : 0);
		struct disk_buffer *buffer;
		struct scatterlist *sgl;
		u32 nents;

		sgl = sgl_alloc_order(size, order, false, gfp, &nents);
		if (!sgl)
			continue;

		buffer = kmalloc(struct_size(buffer, bvecs, nents), GFP_KERNEL);
		if (buffer)
			*buffer = (struct disk_buffer) { .sgl = sgl, .nents = nents, .order = order };
		else
			sgl_free_order(sgl, order);
		return buffer;
	}
	return NULL;
}

/* Returns NULL if the pool is empty, or its buffers are smaller than @len. */
static inline struct disk_buffer *pool_get(struct disk_pool *pool, u32 len)
{
	struct disk_buffer *buffer;

	if (len > pool->buffer_size)
		return NULL;

	spin_lock(&pool->lock);
	buffer = pool->idle;
	if (buffer)
		pool->idle = buffer->next;
	spin_unlock(&pool->lock);
	return buffer;
}

static inline void pool_put(struct disk_buffer *buffer)
{
	struct disk_pool *pool = buffer->pool;

	spin_lock(&pool->lock);
	buffer->next = pool->idle;
	pool->idle = buffer;
	spin_unlock(&pool->lock);
}

/* @pool must be zeroed. The caller must call pool_free() later, even after a failure. */
static inline int pool_fill(struct disk_pool *pool, u32 buffer_size, u32 count)
{
	spin_lock_init(&pool->lock);
	pool->buffer_size = buffer_size;
	while (count--) {
		struct disk_buffer *buffer = buffer_alloc(buffer_size);

		if (!buffer)
			return -ENOMEM;
		buffer->pool = pool;
		pool_put(buffer);
	}
	return 0;
}

/* Every buffer must have been returned to the pool. */
static inline void pool_free(struct disk_pool *pool)
{
	while (pool->idle) {
		struct disk_buffer *buffer = pool->idle;

		pool->idle = buffer->next;
		sgl_free_order(buffer->sgl, buffer->order);
		kfree(buffer);
	}
}

#endif /* _FERRY_DISK_POOL_H */
