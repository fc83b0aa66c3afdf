// SPDX-License-Identifier: GPL-2.0
/* Percentiles of times. A bucket's index is a floating-point number: an exponent and a mantissa. */
#include "bench.h"

void histogram_add(struct histogram *histogram, u64 ns)
{
	u32 shift = max(fls64(ns) - 1 - HISTOGRAM_BITS, 0);
	u32 bucket = (shift << HISTOGRAM_BITS) + (ns >> shift);

	histogram->counts[umin(bucket, ARRAY_SIZE(histogram->counts) - 1)]++;
	histogram->total++;
}

static u64 bucket_middle(u32 bucket)
{
	u32 shift = max(bucket >> HISTOGRAM_BITS, 1) - 1;

	return ((u64)(bucket - (shift << HISTOGRAM_BITS)) << shift) + BIT_ULL(shift) / 2;
}

u64 histogram_percentile(const struct histogram *histogram, u32 percent)
{
	u64 seen = 0;
	u32 bucket;

	for (bucket = 0; bucket < ARRAY_SIZE(histogram->counts) - 1; bucket++) {
		seen += histogram->counts[bucket];
		if (seen * 100 >= (u64)histogram->total * percent)
			break;
	}
	return bucket_middle(bucket);
}
