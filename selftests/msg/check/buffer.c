// SPDX-License-Identifier: GPL-2.0
/*
 * Bulk memory that detects stray accesses. Margins fill the parts of its pages that are not in its
 * list, canaries precede and follow its data, and poison fills it while Ferry must not touch it.
 */

#include <linux/hash.h>
#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "check.h"

/* Fills the bytes of a buffer's pages that are not in its scatterlist. */
#define MARGIN_BYTE	0x6d
/* Bytes of the scatterlist that follow the data, and must stay as they are. */
#define CANARY_LEN	64
#define CANARY_KEY	0x66656e6365ULL
#define POISON_KEY	0x7365616cULL
#define FRAGMENT_LEN	512

static const char *const layout_names[] = {
	[LAYOUT_PAGES] = "pages",
	[LAYOUT_SHIFTED] = "shifted",
	[LAYOUT_RAGGED] = "ragged",
	[LAYOUT_LARGE] = "large",
	[LAYOUT_FRAGMENTS] = "fragments",
	[LAYOUT_BLOCKS] = "blocks",
	NULL
};

static const char *const list_names[] = {
	[LIST_SG] = "sg",
	[LIST_BVEC] = "bvec",
	[LIST_KMALLOC] = "kmalloc",
	[LIST_VMALLOC] = "vmalloc",
	NULL
};

void form_parse(struct check_args *args, struct check_form *form)
{
	form->layout = arg_choice(args, "layout", layout_names, form->layout);
	form->list = arg_choice(args, "list", list_names, form->list);
	form->skip = arg_number(args, "skip", form->skip);
	if (form->skip > SZ_1M || (form->list == LIST_VMALLOC && form->layout == LAYOUT_LARGE))
		args->bad = true;
}

static unsigned int layout_order(enum check_layout layout)
{
	return layout == LAYOUT_LARGE ? PAGE_ALLOC_COSTLY_ORDER : 0;
}

static u32 entry_offset(enum check_layout layout, u32 index)
{
	if (layout == LAYOUT_RAGGED)
		return 1 + index * 37 % 511;
	if (layout == LAYOUT_FRAGMENTS)
		return FRAGMENT_LEN * (1 + index % 5);
	return layout != LAYOUT_PAGES && !index ? 1001 : 0;
}

static u32 entry_len(enum check_layout layout, u32 index)
{
	if (layout == LAYOUT_RAGGED)
		return 1 + hash_32(index, 16) % (PAGE_SIZE - 512);
	if (layout == LAYOUT_FRAGMENTS)
		return FRAGMENT_LEN;
	if (layout == LAYOUT_BLOCKS)
		return SZ_4K - entry_offset(layout, index);
	return (PAGE_SIZE << layout_order(layout)) - entry_offset(layout, index);
}

/* Fills or compares @len bytes at @offset of the list, with the pattern from @position on. */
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

/* Each entry lies in a block of its own. */
static size_t block_size(const struct check_buffer *buffer)
{
	return PAGE_SIZE << layout_order(buffer->form.layout);
}

static struct page *block_alloc(struct check_buffer *buffer, u32 index, gfp_t gfp)
{
	const unsigned int order = layout_order(buffer->form.layout);
	void *block;

	if (order)
		gfp &= ~__GFP_NOFAIL;
	switch (buffer->form.list) {
	case LIST_VMALLOC:
		return vmalloc_to_page(buffer->vmalloc_area + index * PAGE_SIZE);
	case LIST_KMALLOC:
		block = kmalloc(block_size(buffer), gfp);
		return block ? virt_to_page(block) : NULL;
	default:
		return alloc_pages(gfp | __GFP_COMP, order);
	}
}

static void buffer_release(struct check_buffer *buffer)
{
	struct scatterlist *entry;
	int i;

	for_each_sgtable_sg(&buffer->table, entry, i) {
		if (!sg_page(entry) || buffer->vmalloc_area)
			break;
		if (buffer->form.list == LIST_KMALLOC)
			kfree(page_address(sg_page(entry)));
		else
			__free_pages(sg_page(entry), layout_order(buffer->form.layout));
	}
	if (buffer->vmalloc_area)
		vfree(buffer->vmalloc_area);
	sg_free_table(&buffer->table);
	kfree(buffer->bvecs);
	kfree(buffer->kvecs);
	kfree(buffer);
}

static bool lists_alloc(struct check_buffer *buffer, u32 entries, gfp_t gfp)
{
	const enum check_list list = buffer->form.list;

	if (sg_alloc_table(&buffer->table, entries, gfp)) {
		buffer->table = (struct sg_table){};
		return false;
	}
	gfp &= ~__GFP_NOFAIL;
	if (list == LIST_BVEC)
		buffer->bvecs = kmalloc_objs(*buffer->bvecs, entries, gfp);
	if (list == LIST_VMALLOC)
		buffer->vmalloc_area = vmalloc_array(entries, PAGE_SIZE);
	if (list == LIST_KMALLOC || buffer->vmalloc_area)
		buffer->kvecs = kmalloc_objs(*buffer->kvecs, entries, gfp);
	return list == LIST_SG || buffer->bvecs || buffer->kvecs;
}

/* Merges entries that are adjacent in the vmalloc area, so that a kvec spans scattered pages. */
static void kvec_append(struct check_buffer *buffer, struct scatterlist *entry, u32 index)
{
	struct kvec *next = &buffer->kvecs[buffer->num_kvecs];
	void *start = sg_virt(entry);

	if (buffer->vmalloc_area) {
		start = buffer->vmalloc_area + index * PAGE_SIZE + entry->offset;
		if (index && next[-1].iov_base + next[-1].iov_len == start) {
			next[-1].iov_len += entry->length;
			return;
		}
	}
	*next = (struct kvec){ start, entry->length };
	buffer->num_kvecs++;
}

struct check_buffer *buffer_alloc(u32 size, struct check_form form, gfp_t gfp)
{
	struct check_buffer *buffer = kzalloc_obj(*buffer, gfp);
	struct scatterlist *entry;
	u32 entries = 0;
	int i;

	if (!buffer)
		return NULL;
	buffer->size = size;
	buffer->form = form;
	for (u32 len = 0; len < form.skip + size + CANARY_LEN; entries++)
		len += entry_len(form.layout, entries);
	if (!lists_alloc(buffer, entries, gfp))
		goto release;
	for_each_sgtable_sg(&buffer->table, entry, i) {
		const u32 offset = entry_offset(form.layout, i), len = entry_len(form.layout, i);
		struct page *page = block_alloc(buffer, i, gfp);

		if (!page)
			goto release;
		sg_set_page(entry, page, len, offset);
		memset(page_address(page), MARGIN_BYTE, offset);
		memset(sg_virt(entry) + len, MARGIN_BYTE, block_size(buffer) - offset - len);
		if (buffer->bvecs)
			bvec_set_page(&buffer->bvecs[i], page, len, offset);
		if (buffer->kvecs)
			kvec_append(buffer, entry, i);
	}
	buffer_walk(buffer, 0, form.skip, CANARY_KEY, 0, true);
	return buffer;

release:
	buffer_release(buffer);
	return NULL;
}

bool buffer_suits(const struct check_buffer *buffer, u32 size, struct check_form form)
{
	return buffer && buffer->size >= size && !memcmp(&buffer->form, &form, sizeof(form));
}

static bool entry_intact(struct check_buffer *buffer, struct scatterlist *entry, u32 index)
{
	const enum check_layout layout = buffer->form.layout;
	const u32 offset = entry_offset(layout, index), len = entry_len(layout, index);

	return entry->offset == offset && entry->length == len && !sg_dma_address(entry) &&
	       !memchr_inv(page_address(sg_page(entry)), MARGIN_BYTE, offset) &&
	       !memchr_inv(sg_virt(entry) + len, MARGIN_BYTE, block_size(buffer) - offset - len);
}

void buffer_free(struct check_end *end, struct check_buffer *buffer)
{
	struct scatterlist *entry;
	int i;

	if (!buffer)
		return;
	buffer_unpoison(end, buffer);
	for_each_sgtable_sg(&buffer->table, entry, i) {
		if (!entry_intact(buffer, entry, i))
			violation(end, "scatterlist entry %d, or the memory around it, changed", i);
	}
	if (!buffer_walk(buffer, 0, buffer->form.skip, CANARY_KEY, 0, false))
		violation(end, "memory before the offset was written");
	buffer_release(buffer);
}

struct ferry_sg buffer_sg(struct check_buffer *buffer, u32 len)
{
	if (!len)
		return (struct ferry_sg){};
	return (struct ferry_sg){ buffer->table.sgl, buffer->table.orig_nents, len };
}

/* Sets either @sg or @vec, and leaves the other alone. */
void buffer_describe(struct check_buffer *buffer, u32 len, struct ferry_sg *sg,
		     struct ferry_vec *vec)
{
	if (!len)
		return;
	if (buffer->bvecs)
		*vec = ferry_vec_bvec(buffer->bvecs, buffer->table.orig_nents, buffer->form.skip, len);
	else if (buffer->kvecs)
		*vec = ferry_vec_kvec(buffer->kvecs, buffer->num_kvecs, buffer->form.skip, len);
	else if (buffer->form.skip)
		*vec = ferry_vec_sg(buffer->table.sgl, buffer->table.orig_nents, buffer->form.skip, len);
	else
		*sg = buffer_sg(buffer, len);
}

void buffer_fill(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position)
{
	buffer_walk(buffer, buffer->form.skip + offset, len, key, position, true);
}

bool buffer_holds(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position)
{
	return buffer_walk(buffer, buffer->form.skip + offset, len, key, position, false);
}

/* Puts a canary after the first @len bytes, which are about to be received. */
void buffer_set_canary(struct check_buffer *buffer, u32 len)
{
	buffer_fill(buffer, len, CANARY_LEN, CANARY_KEY, 0);
}

bool buffer_has_canary(struct check_buffer *buffer, u32 len)
{
	return buffer_holds(buffer, len, CANARY_LEN, CANARY_KEY, 0);
}

/* After buffer_set_canary(): whether @len bytes of the pattern arrived, and no more. */
bool buffer_received(struct check_buffer *buffer, u32 len, u64 key, u64 position)
{
	return buffer_holds(buffer, 0, len, key, position) && buffer_has_canary(buffer, len);
}

/* For memory that Ferry has given back. A late read then shows as corruption at the other end. */
void buffer_poison(struct check_buffer *buffer)
{
	if (!buffer || buffer->poisoned)
		return;
	buffer_fill(buffer, 0, buffer->size, POISON_KEY, 0);
	buffer->poisoned = true;
}

void buffer_unpoison(struct check_end *end, struct check_buffer *buffer)
{
	if (!buffer || !buffer->poisoned)
		return;
	if (!buffer_holds(buffer, 0, buffer->size, POISON_KEY, 0))
		violation(end, "memory was written after Ferry had given it back");
	buffer->poisoned = false;
}
