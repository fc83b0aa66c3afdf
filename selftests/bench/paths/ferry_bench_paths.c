// SPDX-License-Identifier: GPL-2.0
/*
 * Times ways of getting a path, for bench/paths.sh and paths-counted.sh. Write "CONTENDER ENTRIES
 * CALLS" to the debugfs file "run"; "picoseconds" then has the time of one call. CONTENDER is
 * "ferry", "ib_sa", or any other word for a bare rhashtable. Entry i is the path from softib1 to
 * fe80::1:0:i, whose DLID is 9. "ib_sa" always asks for the path to softib2. The calls run in the
 * writer's task, and writes must not overlap.
 */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/prandom.h>
#include <linux/rhashtable.h>
#include <linux/vmalloc.h>
#include <rdma/ferry.h>
#include <rdma/ib_cache.h>

#define DLID 9

/* As large as the key of Ferry's cache. */
struct path_key {
	union ib_gid dgid, sgid;
	u64 service_id;
	u32 device, port;
	u16 pkey, qos_class, kind, traffic_class;
};

struct entry {
	struct rhash_head link;
	struct path_key key;
	struct sa_path_rec rec;
};

static const struct rhashtable_params params = {
	.head_offset = offsetof(struct entry, link),
	.key_offset = offsetof(struct entry, key),
	.key_len = sizeof(struct path_key),
};

static struct rhashtable table;
static u32 table_entries;
static struct ib_sa_client sa_client;
static struct ib_device *device;
static struct dentry *directory;
static struct path_key first = { .dgid.raw = { 0xfe, 0x80, [11] = 1 }, .port = 1, .pkey = 0xffff };
static u64 picoseconds;

static void set_index(union ib_gid *gid, __be32 index)
{
	memcpy(&gid->raw[12], &index, sizeof(index));
}

static int fill_table(u32 entries)
{
	for (; table_entries < entries; table_entries++) {
		struct entry *entry = kzalloc_obj(*entry);

		if (!entry)
			return -ENOMEM;
		entry->key = first;
		set_index(&entry->key.dgid, htonl(table_entries));
		entry->rec.ib.dlid = htons(DLID);
		if (rhashtable_insert_fast(&table, &entry->link, params)) {
			kfree(entry);
			return -ENOMEM;
		}
		cond_resched();
	}
	flush_work(&table.run_work);
	return 0;
}

static noinline int table_lookup(const struct path_key *key, struct sa_path_rec *rec)
{
	struct entry *entry;

	guard(rcu)();
	entry = rhashtable_lookup(&table, key, params);
	if (!entry)
		return -EAGAIN;
	*rec = entry->rec;
	return 0;
}

static int run_table(const __be32 *order, u32 calls)
{
	struct path_key key = first;
	struct sa_path_rec rec;
	u32 i;

	for (i = 0; i < calls; i++) {
		set_index(&key.dgid, order[i]);
		if (table_lookup(&key, &rec) || rec.ib.dlid != htons(DLID))
			return -EBADMSG;
	}
	return 0;
}

static int run_ferry(const __be32 *order, u32 calls)
{
	struct ferry_path_query query = {
		.size = sizeof(query),
		.dest = { .type = FERRY_DEST_GID, .gid = first.dgid },
		.device = device,
		.port = first.port,
		.sgid = first.sgid,
		.pkey = first.pkey,
	};
	struct ferry_path path = { .size = sizeof(path) };
	u32 i;

	for (i = 0; i < calls; i++) {
		set_index(&query.dest.gid, order[i]);
		if (ferry_path_lookup(&query, &path) || path.rec.ib.dlid != htons(DLID))
			return -EBADMSG;
	}
	return 0;
}

struct answer {
	struct completion done;
	bool is_right;
};

static void on_answer(int status, struct sa_path_rec *rec, unsigned int count, void *context)
{
	struct answer *answer = context;

	answer->is_right = !status && rec->ib.dlid == htons(DLID);
	complete(&answer->done);
}

/* The destination has to confirm the path, so it is a real port: that of softib2. */
static int run_ib_sa(const __be32 *order, u32 calls)
{
	ib_sa_comp_mask mask = IB_SA_PATH_REC_DGID | IB_SA_PATH_REC_SGID | IB_SA_PATH_REC_PKEY |
			       IB_SA_PATH_REC_NUMB_PATH | IB_SA_PATH_REC_SERVICE_ID;
	struct sa_path_rec rec = {
		.dgid.raw = { 0xfe, 0x80, [8] = 2, [14] = 3, 1 },
		.service_id = cpu_to_be64(1),
		.sgid = first.sgid,
		.pkey = htons(first.pkey),
		.numb_path = 1,
	};
	struct answer answer = { .is_right = true };
	struct ib_sa_query *query;
	u32 i;

	for (i = 0; i < calls && answer.is_right; i++) {
		init_completion(&answer.done);
		if (ib_sa_path_rec_get(&sa_client, device, first.port, &rec, mask, 10000, GFP_KERNEL,
				       on_answer, &answer, &query) < 0)
			return -EIO;
		wait_for_completion(&answer.done);
	}
	return answer.is_right ? 0 : -EBADMSG;
}

static ssize_t run_write(struct file *file, const char __user *user, size_t size, loff_t *at)
{
	char *line __free(kfree) = memdup_user_nul(user, size);
	int (*run)(const __be32 *order, u32 calls);
	u32 entries, calls, i;
	__be32 *order;
	char name[16];
	u64 began;
	int err;

	if (IS_ERR(line))
		return PTR_ERR(line);
	if (sscanf(line, "%15s %u %u", name, &entries, &calls) != 3 || !entries || !calls)
		return -EINVAL;
	run = !strcmp(name, "ferry") ? run_ferry : !strcmp(name, "ib_sa") ? run_ib_sa : run_table;
	if (run == run_table && fill_table(entries))
		return -ENOMEM;
	order = vmalloc_array(calls, sizeof(*order));
	if (!order)
		return -ENOMEM;
	for (i = 0; i < calls; i++)
		order[i] = htonl(get_random_u32_below(entries));

	began = ktime_get_ns();
	err = run(order, calls);
	picoseconds = div_u64((ktime_get_ns() - began) * 1000, calls);
	vfree(order);
	return err ?: size;
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.write = run_write,
};

static int find_device(struct ib_device *candidate)
{
	if (!strcmp(dev_name(&candidate->dev), "softib1"))
		device = candidate;
	return -EOPNOTSUPP;
}

static int __init bench_init(void)
{
	static struct ib_client finder = { .name = KBUILD_MODNAME, .add = find_device };
	int err = ib_register_client(&finder);

	if (err)
		return err;
	ib_unregister_client(&finder);
	if (!device || rdma_query_gid(device, first.port, 0, &first.sgid))
		return -ENODEV;
	err = rhashtable_init(&table, &params);
	if (err)
		return err;
	ib_sa_register_client(&sa_client);
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("run", 0200, directory, NULL, &run_fops);
	debugfs_create_u64("picoseconds", 0400, directory, &picoseconds);
	return 0;
}
module_init(bench_init);

static void free_entry(void *entry, void *unused)
{
	kfree(entry);
}

static void __exit bench_exit(void)
{
	debugfs_remove(directory);
	ib_sa_unregister_client(&sa_client);
	rhashtable_free_and_destroy(&table, free_entry, NULL);
}
module_exit(bench_exit);

MODULE_DESCRIPTION("Times Ferry's path cache and its contenders");
MODULE_LICENSE("GPL");
