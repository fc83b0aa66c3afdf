// SPDX-License-Identifier: GPL-2.0
/* Exports, revokes and verifies regions. Revoked memory is kept, poisoned, until "reset". */

#include <linux/delay.h>

#include "check.h"

#define GROWTH_SECONDS	60

struct check_region {
	struct list_head link;
	struct check_buffer *memory;
	u64 key;
	/* Bit N of a signal says that the Nth @slice bytes hold the pattern of this seed. */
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
	if (!buffer_has_canary(region->memory, region->memory->size))
		violation(end, "memory beyond a region was written");
	buffer_free(end, region->memory);
	kfree(region);
}

static int region_export(struct check_end *end, struct check_region *region, u32 access)
{
	struct ferry_vec vec = {};
	struct ferry_sg sg = {};
	int error;

	buffer_describe(region->memory, region->memory->size, &sg, &vec);
	guard(end)(end);
	if (vec.type)
		error = with_irqs_off(ferry_region_export_vec(end->channel, &vec, access, &region->key));
	else
		error = with_irqs_off(ferry_region_export(end->channel, &sg, access, &region->key));
	if (error)
		return error;
	if (region_find(end, region->key))
		violation(end, "key %#llx is used again", region->key);
	list_add(&region->link, &end->regions);
	counter_set(end, C_KEY, region->key);
	return 0;
}

/* An elastic channel may have to grow first. Only the writable callback leads to another try. */
static int region_export_when_writable(struct check_end *end, struct check_region *region,
				       u32 access)
{
	const unsigned long deadline = jiffies + GROWTH_SECONDS * HZ;

	for (;;) {
		const s64 writable = counter(end, C_WRITABLE);
		const int error = region_export(end, region, access);

		if (error != -EAGAIN)
			return error;
		counter_add(end, C_FULL, 1);
		while (counter(end, C_WRITABLE) == writable) {
			if (time_after(jiffies, deadline))
				return -ETIME;
			fsleep(USEC_PER_MSEC);
		}
	}
}

int command_export(struct check_end *end, struct check_args *args)
{
	const u32 access = arg_choice(args, "access", access_names,
				      FERRY_REGION_READ | FERRY_REGION_WRITE);
	const u32 size = arg_number(args, "size", PAGE_SIZE);
	const u64 seed = arg_number(args, "seed", 0);
	const u64 signal_seed = arg_number(args, "signal_seed", 0);
	const u32 slice = arg_number(args, "slice", 0);
	struct check_region *region;
	struct check_buffer *memory;
	struct check_form form = {};
	int error;

	form_parse(args, &form);
	if (args_bad(args) || size > SZ_256M)
		return CHECK_BAD_COMMAND;
	memory = buffer_alloc(size, form, CHECK_GFP);
	if (!memory)
		return -ENOMEM;
	buffer_fill(memory, 0, size, pattern_key(seed, PART_BULK), 0);
	buffer_set_canary(memory, size);
	region = kzalloc_obj(*region, CHECK_GFP);
	region->memory = memory;
	region->signal_seed = signal_seed;
	region->slice = slice;
	error = region_export_when_writable(end, region, access);
	if (error)
		region_free(end, region);
	return error;
}

int region_revoke(struct check_end *end, u64 key)
{
	const int error = ferry_region_revoke(end->channel, key);
	struct check_region *region;

	guard(end)(end);
	region = region_find(end, key);
	if (region)
		buffer_poison(region->memory);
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
	guard(end)(end);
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

	guard(end)(end);
	list_for_each_entry(region, &end->regions, link) {
		if (!region->slice || region->memory->poisoned)
			continue;
		for (u32 bit = 0; bit < 64; bit++) {
			if (bits & BIT_ULL(bit) &&
			    !region_holds(region, bit * region->slice, region->slice,
					  region->signal_seed))
				violation(end, "signal %u overtook its write", bit);
		}
	}
}

void regions_poison(struct check_end *end)
{
	struct check_region *region;

	guard(end)(end);
	list_for_each_entry(region, &end->regions, link)
		buffer_poison(region->memory);
}

void regions_free(struct check_end *end)
{
	struct check_region *region, *next;

	list_for_each_entry_safe(region, next, &end->regions, link)
		region_free(end, region);
}
