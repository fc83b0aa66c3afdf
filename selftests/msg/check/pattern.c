// SPDX-License-Identifier: GPL-2.0
/* Test data in which every byte is computed from a key and the byte's position. */

#include <linux/hash.h>
#include <linux/siphash.h>
#include <linux/unaligned.h>

#include "check.h"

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
