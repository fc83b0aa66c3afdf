// SPDX-License-Identifier: GPL-2.0
/*
 * Data in which every byte follows from a key and its position, and bulk memory
 * that shows when it is written out of bounds or out of turn.
 */

#include <linux/hash.h>
#include <linux/mm.h>
#include <linux/siphash.h>
#include <linux/unaligned.h>

#include "check.h"

/* Fills the bytes of a buffer's pages that are not in its scatterlist. */
#define MARGIN_BYTE	0x6d
/* Bytes of the scatterlist that follow the data, and must stay as they are. */
#define FENCE_LEN	64
#define FENCE_KEY	0x66656e6365ULL
#define SEAL_KEY	0x7365616cULL

const char *const check_layouts[] = {
	[LAYOUT_PAGES] = "pages",
	[LAYOUT_SHIFTED] = "shifted",
	[LAYOUT_RAGGED] = "ragged",
	[LAYOUT_LARGE] = "large",
	NULL
};

u64 pattern_key(u64 seed, u64 value)
{
	static const siphash_key_t fixed;

	return siphash_2u64(seed, value, &fixed);
}

static u64 pattern_word(u64 key, u64 position)
{
	return key + position / 8 * GOLDEN_RATIO_64;
}

static u8 pattern_byte(u64 key, u64 position)
{
	return pattern_word(key, position) >> (position % 8 * 8);
}

void pattern_fill(void *data, u32 len, u64 key, u64 position)
{
	const u64 end = position + len;

	while (position < end) {
		if (position % 8 || end - position < 8) {
			*(u8 *)data++ = pattern_byte(key, position++);
			continue;
		}
		put_unaligned_le64(pattern_word(key, position), data);
		data += 8;
		position += 8;
	}
}

bool pattern_holds(const void *data, u32 len, u64 key, u64 position)
{
	const u64 end = position + len;

	while (position < end) {
		if (position % 8 || end - position < 8) {
			if (*(const u8 *)data++ != pattern_byte(key, position++))
				return false;
			continue;
		}
		if (get_unaligned_le64(data) != pattern_word(key, position))
			return false;
		data += 8;
		position += 8;
	}
	return true;
}

static unsigned int layout_order(enum check_layout layout)
{
	return layout == LAYOUT_LARGE ? PAGE_ALLOC_COSTLY_ORDER : 0;
}

static u32 entry_offset(enum check_layout layout, u32 index)
{
	if (layout == LAYOUT_RAGGED)
		return 1 + index * 37 % 511;
	return layout != LAYOUT_PAGES && !index ? 1001 : 0;
}

static u32 entry_len(enum check_layout layout, u32 index)
{
	if (layout == LAYOUT_RAGGED)
		return 1 + hash_32(index, 16) % (PAGE_SIZE - 512);
	return (PAGE_SIZE << layout_order(layout)) - entry_offset(layout, index);
}

static void buffer_release(struct check_buffer *buffer)
{
	struct scatterlist *entry;
	int i;

	for_each_sgtable_sg(&buffer->table, entry, i) {
		if (sg_page(entry))
			__free_pages(sg_page(entry), layout_order(buffer->layout));
	}
	sg_free_table(&buffer->table);
	kfree(buffer);
}

struct check_buffer *buffer_alloc(u32 size, enum check_layout layout)
{
	struct check_buffer *buffer = kzalloc_obj(*buffer, CHECK_GFP);
	const unsigned int order = layout_order(layout);
	struct scatterlist *entry;
	u32 entries = 0;
	int i;

	buffer->size = size;
	buffer->layout = layout;
	for (u32 len = 0; len < size + FENCE_LEN; entries++)
		len += entry_len(layout, entries);
	if (sg_alloc_table(&buffer->table, entries, CHECK_GFP)) {
		kfree(buffer);
		return NULL;
	}
	for_each_sgtable_sg(&buffer->table, entry, i) {
		struct page *page = alloc_pages(order ? GFP_KERNEL | __GFP_COMP : CHECK_GFP, order);
		const u32 offset = entry_offset(layout, i), len = entry_len(layout, i);

		if (!page) {
			buffer_release(buffer);
			return NULL;
		}
		sg_set_page(entry, page, len, offset);
		memset(page_address(page), MARGIN_BYTE, offset);
		memset(sg_virt(entry) + len, MARGIN_BYTE, page_size(page) - offset - len);
	}
	return buffer;
}

static bool entry_intact(struct scatterlist *entry, enum check_layout layout, u32 index)
{
	const u32 offset = entry_offset(layout, index), len = entry_len(layout, index);
	struct page *page = sg_page(entry);

	return entry->offset == offset && entry->length == len && !sg_dma_address(entry) &&
	       !memchr_inv(page_address(page), MARGIN_BYTE, offset) &&
	       !memchr_inv(sg_virt(entry) + len, MARGIN_BYTE, page_size(page) - offset - len);
}

void buffer_free(struct check_end *end, struct check_buffer *buffer)
{
	struct scatterlist *entry;
	int i;

	if (!buffer)
		return;
	buffer_unseal(end, buffer);
	for_each_sgtable_sg(&buffer->table, entry, i) {
		if (!entry_intact(entry, buffer->layout, i))
			violation(end, "scatterlist entry %d, or the memory around it, changed", i);
	}
	buffer_release(buffer);
}

struct ferry_sg buffer_sg(struct check_buffer *buffer, u32 len)
{
	if (!len)
		return (struct ferry_sg){};
	return (struct ferry_sg){ buffer->table.sgl, buffer->table.orig_nents, len };
}

/* The pattern's byte at @position belongs at @offset of the buffer. */
static bool buffer_walk(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position,
			bool fill)
{
	if (!len)
		return true;
	for (struct scatterlist *entry = buffer->table.sgl; entry && len; entry = sg_next(entry)) {
		u32 piece;

		if (offset >= entry->length) {
			offset -= entry->length;
			continue;
		}
		piece = min(len, entry->length - offset);
		if (fill)
			pattern_fill(sg_virt(entry) + offset, piece, key, position);
		else if (!pattern_holds(sg_virt(entry) + offset, piece, key, position))
			return false;
		position += piece;
		len -= piece;
		offset = 0;
	}
	return !len;
}

void buffer_fill(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position)
{
	buffer_walk(buffer, offset, len, key, position, true);
}

bool buffer_holds(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position)
{
	return buffer_walk(buffer, offset, len, key, position, false);
}

/* Prepares to receive @len bytes. */
void buffer_fence(struct check_buffer *buffer, u32 len)
{
	buffer_fill(buffer, len, FENCE_LEN, FENCE_KEY, 0);
}

bool buffer_fenced(struct check_buffer *buffer, u32 len)
{
	return buffer_holds(buffer, len, FENCE_LEN, FENCE_KEY, 0);
}

/* After buffer_fence(): whether those bytes arrived, and no more. */
bool buffer_received(struct check_buffer *buffer, u32 len, u64 key, u64 position)
{
	return buffer_holds(buffer, 0, len, key, position) && buffer_fenced(buffer, len);
}

/* Ferry has given the memory back. A late read now shows at the other end. */
void buffer_seal(struct check_buffer *buffer)
{
	if (!buffer || buffer->sealed)
		return;
	buffer_fill(buffer, 0, buffer->size, SEAL_KEY, 0);
	buffer->sealed = true;
}

void buffer_unseal(struct check_end *end, struct check_buffer *buffer)
{
	if (!buffer || !buffer->sealed)
		return;
	if (!buffer_holds(buffer, 0, buffer->size, SEAL_KEY, 0))
		violation(end, "memory was written after Ferry had given it back");
	buffer->sealed = false;
}
