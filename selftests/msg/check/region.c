// SPDX-License-Identifier: GPL-2.0
/* Exported memory. It stays, sealed, after it has been revoked. */

#include "check.h"

struct check_region {
	struct list_head link;
	struct check_buffer *memory;
	u64 key;
	/* Bit N of a signal says that slice N holds the pattern of this seed. */
	u64 signal_seed;
	u32 slice;
};

static const char *const access_names[] = {
	[0] = "none",
	[FERRY_REGION_READ] = "read",
	[FERRY_REGION_WRITE] = "write",
	[FERRY_REGION_READ | FERRY_REGION_WRITE] = "both",
	NULL
};

static struct check_region *region_find(struct check_end *end, u64 key)
{
	struct check_region *region;

	list_for_each_entry(region, &end->regions, link) {
		if (region->key == key)
			return region;
	}
	return NULL;
}

static bool region_holds(struct check_region *region, u32 offset, u32 len, u64 seed)
{
	return buffer_holds(region->memory, offset, len, pattern_key(seed, PART_BULK), offset);
}

static void region_free(struct check_end *end, struct check_region *region)
{
	if (!buffer_fenced(region->memory, region->memory->size))
		violation(end, "memory beyond a region was written");
	buffer_free(end, region->memory);
	kfree(region);
}

int command_export(struct check_end *end, struct check_args *args)
{
	const u32 access = arg_choice(args, "access", access_names,
				      FERRY_REGION_READ | FERRY_REGION_WRITE);
	const enum check_layout layout = arg_choice(args, "layout", check_layouts, LAYOUT_PAGES);
	const u32 size = arg_number(args, "size", PAGE_SIZE);
	const u64 seed = arg_number(args, "seed", 0);
	const u64 signal_seed = arg_number(args, "signal_seed", 0);
	const u32 slice = arg_number(args, "slice", 0);
	struct check_region *region;
	struct check_buffer *memory;
	struct ferry_sg sg;
	int error;

	if (args_bad(args) || size > SZ_256M)
		return CHECK_BAD_COMMAND;
	memory = buffer_alloc(size, layout);
	if (!memory)
		return -ENOMEM;
	buffer_fill(memory, 0, size, pattern_key(seed, PART_BULK), 0);
	buffer_fence(memory, size);
	sg = buffer_sg(memory, size);
	region = kzalloc_obj(*region, CHECK_GFP);
	region->memory = memory;
	region->signal_seed = signal_seed;
	region->slice = slice;

	guard(mutex)(&end->lock);
	error = with_irqs_off(ferry_region_export(end->channel, &sg, access, &region->key));
	if (error) {
		region_free(end, region);
		return error;
	}
	if (region_find(end, region->key))
		violation(end, "key %#llx is used again", region->key);
	list_add(&region->link, &end->regions);
	counter_set(end, C_KEY, region->key);
	return 0;
}

int region_revoke(struct check_end *end, u64 key)
{
	const int error = ferry_region_revoke(end->channel, key);
	struct check_region *region;

	guard(mutex)(&end->lock);
	region = region_find(end, key);
	if (region)
		buffer_seal(region->memory);
	return error;
}

int command_revoke(struct check_end *end, struct check_args *args)
{
	const u64 key = arg_number(args, "key", counter(end, C_KEY));

	return args_bad(args) ? CHECK_BAD_COMMAND : region_revoke(end, key);
}

int command_verify(struct check_args *args)
{
	struct check_end *end = end_find(args->name);
	struct check_region *region;
	u32 offset, len;
	u64 seed;

	if (!end)
		return CHECK_BAD_COMMAND;
	guard(mutex)(&end->lock);
	region = region_find(end, arg_number(args, "key", counter(end, C_KEY)));
	if (!region)
		return CHECK_BAD_COMMAND;
	offset = arg_number(args, "offset", 0);
	len = arg_number(args, "len", region->memory->size - offset);
	seed = arg_number(args, "seed", 0);
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	return region_holds(region, offset, len, seed) ? 0 : CHECK_MISMATCH;
}

void regions_signalled(struct check_end *end, u64 bits)
{
	struct check_region *region;

	guard(mutex)(&end->lock);
	list_for_each_entry(region, &end->regions, link) {
		if (!region->slice || region->memory->sealed)
			continue;
		for (u32 bit = 0; bit < 64; bit++) {
			if (bits & BIT_ULL(bit) &&
			    !region_holds(region, bit * region->slice, region->slice,
					  region->signal_seed))
				violation(end, "signal %u overtook its write", bit);
		}
	}
}

void regions_seal(struct check_end *end)
{
	struct check_region *region;

	guard(mutex)(&end->lock);
	list_for_each_entry(region, &end->regions, link)
		buffer_seal(region->memory);
}

void regions_free(struct check_end *end)
{
	struct check_region *region, *next;

	list_for_each_entry_safe(region, next, &end->regions, link)
		region_free(end, region);
}
