// SPDX-License-Identifier: GPL-2.0

/*
 * The C half of rust/os/rcu_map.rs. rhashtable's functions are inlines that are fast only with
 * constant parameters, so they are instantiated here.
 */

/* A lookup hashes seven words. One multiplication for each is much cheaper than jhash2(). */
static __always_inline u32 rcu_map_hash(const void *data, u32 len, u32 seed)
{
	const u64 *key = data;
	u64 hash = seed;

#define MIX(word) (hash = (ror64(hash, 32) ^ key[word]) * GOLDEN_RATIO_64)
	MIX(0), MIX(1), MIX(2), MIX(3), MIX(4), MIX(5), MIX(6);
#undef MIX
	return hash >> 32;
}

static __always_inline int rcu_map_compare(struct rhashtable_compare_arg *arg,
					   const void *object)
{
	const u64 *a = arg->key, *b = ((const struct ferry_rcu_node *)object)->key;

	return a[0] != b[0] || a[1] != b[1] || a[2] != b[2] || a[3] != b[3] ||
	       a[4] != b[4] || a[5] != b[5] || a[6] != b[6];
}

static const struct rhashtable_params rcu_map_params = {
	.head_offset = offsetof(struct ferry_rcu_node, link),
	.key_offset = offsetof(struct ferry_rcu_node, key),
	.key_len = sizeof_field(struct ferry_rcu_node, key),
	.hashfn = rcu_map_hash,
	.obj_cmpfn = rcu_map_compare,
	.automatic_shrinking = true,
};

int ferry_helper_rcu_map_init(struct rhashtable *table)
{
	return rhashtable_init(table, &rcu_map_params);
}

struct ferry_rcu_node *ferry_helper_rcu_map_find(struct rhashtable *table,
						 const u64 *key)
{
	return rhashtable_lookup(table, key, rcu_map_params);
}

int ferry_helper_rcu_map_insert(struct rhashtable *table,
				struct ferry_rcu_node *node)
{
	return rhashtable_insert_fast(table, &node->link, rcu_map_params);
}

int ferry_helper_rcu_map_replace(struct rhashtable *table,
				 struct ferry_rcu_node *old,
				 struct ferry_rcu_node *node)
{
	return rhashtable_replace_fast(table, &old->link, &node->link,
				       rcu_map_params);
}

void ferry_helper_rcu_map_remove(struct rhashtable *table,
				 struct ferry_rcu_node *node)
{
	rhashtable_remove_fast(table, &node->link, rcu_map_params);
}

void ferry_helper_rcu_map_free(struct ferry_rcu_node *node)
{
	kfree_rcu(node, rcu);
}
