// SPDX-License-Identifier: GPL-2.0
/* Allocates the buffers that hold a stream's messages. */
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "bench.h"

static int buffer_alloc(struct buffer *buffer, u32 size)
{
	bool is_contiguous = size <= KMALLOC_MAX_SIZE;
	u32 piece = is_contiguous ? size : PAGE_SIZE, i;
	struct scatterlist *sg;

	buffer->data = is_contiguous ? kzalloc(size, GFP_KERNEL) : vzalloc(size);
	if (!buffer->data || sg_alloc_table(&buffer->table, DIV_ROUND_UP(size, piece), GFP_KERNEL))
		return -ENOMEM;
	for_each_sgtable_sg(&buffer->table, sg, i) {
		if (is_contiguous)
			sg_set_buf(sg, buffer->data, size);
		else
			sg_set_page(sg, vmalloc_to_page(buffer->data + i * piece), piece, 0);
	}
	return 0;
}

static int buffer_alloc_pieces(struct buffer *buffer, u32 size)
{
	struct scatterlist *sg;
	u32 i;

	if (size % PIECE_SIZE || size > KMALLOC_MAX_SIZE / 2)
		return -EINVAL;
	buffer->data = kzalloc(2 * size, GFP_KERNEL);
	if (!buffer->data || sg_alloc_table(&buffer->table, size / PIECE_SIZE, GFP_KERNEL))
		return -ENOMEM;
	for_each_sgtable_sg(&buffer->table, sg, i)
		sg_set_buf(sg, buffer->data + 2 * i * PIECE_SIZE, PIECE_SIZE);
	return 0;
}

struct buffer *buffers_alloc(u32 count, u32 size, bool in_pieces)
{
	struct buffer *buffers = kzalloc_objs(*buffers, count);
	u32 i;

	for (i = 0; buffers && i < count; i++) {
		if ((in_pieces ? buffer_alloc_pieces : buffer_alloc)(&buffers[i], size)) {
			buffers_free(buffers, count);
			return NULL;
		}
	}
	return buffers;
}

void buffers_free(struct buffer *buffers, u32 count)
{
	while (buffers && count--) {
		sg_free_table(&buffers[count].table);
		kvfree(buffers[count].data);
	}
	kfree(buffers);
}
