// SPDX-License-Identifier: GPL-2.0
/*
 * A user of ib_sa that does not depend on Ferry, so path/stock.sh can load and unload Ferry under
 * it. Writing "DEVICE DGID" to its debugfs file "run" starts a thread that keeps IN_FLIGHT queries
 * for that path outstanding. Writing "stop" ends the thread, and fails if any query has failed.
 * There is no lock, so writes must not overlap.
 */
#include <linux/debugfs.h>
#include <linux/inet.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_sa.h>

#define IN_FLIGHT	16
#define TIMEOUT_MS	120000

static struct ib_sa_client sa_client;
static struct task_struct *thread;
static struct dentry *directory;
static struct ib_device *device;
static char device_name[IB_DEVICE_NAME_MAX];
static struct sa_path_rec wanted = { .numb_path = 1 };
static DEFINE_SEMAPHORE(room, IN_FLIGHT);
static int failure;

static void on_answer(int status, struct sa_path_rec *rec, unsigned int count, void *context)
{
	if (status || memcmp(&rec->dgid, &wanted.dgid, sizeof(rec->dgid)))
		WRITE_ONCE(failure, status ?: -EBADMSG);
	up(&room);
}

static int keep_asking(void *unused)
{
	ib_sa_comp_mask mask = IB_SA_PATH_REC_DGID | IB_SA_PATH_REC_SGID | IB_SA_PATH_REC_NUMB_PATH;
	struct ib_sa_query *query;
	int i;

	while (!kthread_should_stop()) {
		down(&room);
		i = ib_sa_path_rec_get(&sa_client, device, 1, &wanted, mask, TIMEOUT_MS, GFP_KERNEL,
				       on_answer, NULL, &query);
		if (i < 0)
			on_answer(i, NULL, 0, NULL);
		cond_resched();
	}
	for (i = 0; i < IN_FLIGHT; i++)
		down(&room);
	sema_init(&room, IN_FLIGHT);
	return READ_ONCE(failure);
}

static int find_device(struct ib_device *candidate)
{
	if (!strcmp(dev_name(&candidate->dev), device_name))
		device = candidate;
	return -EOPNOTSUPP;
}

static int stop(void)
{
	struct task_struct *running = xchg(&thread, NULL);

	return running ? kthread_stop(running) : -ESRCH;
}

static ssize_t run_write(struct file *file, const char __user *user, size_t size, loff_t *at)
{
	char *line __free(kfree) = memdup_user_nul(user, size);
	struct ib_client finder = { .name = KBUILD_MODNAME, .add = find_device };
	struct task_struct *started;
	char gid[INET6_ADDRSTRLEN];

	if (IS_ERR(line))
		return PTR_ERR(line);
	if (sysfs_streq(line, "stop"))
		return stop() ?: size;
	if (thread || sscanf(line, "%63s %45s", device_name, gid) != 2 ||
	    !in6_pton(gid, -1, wanted.dgid.raw, -1, NULL) || ib_register_client(&finder))
		return -EINVAL;
	ib_unregister_client(&finder);
	if (!device || rdma_query_gid(device, 1, 0, &wanted.sgid))
		return -ENODEV;
	started = kthread_run(keep_asking, NULL, KBUILD_MODNAME);
	if (IS_ERR(started))
		return PTR_ERR(started);
	thread = started;
	return size;
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.write = run_write,
};

static int __init stock_init(void)
{
	ib_sa_register_client(&sa_client);
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("run", 0200, directory, NULL, &run_fops);
	return 0;
}
module_init(stock_init);

static void __exit stock_exit(void)
{
	debugfs_remove(directory);
	stop();
	ib_sa_unregister_client(&sa_client);
}
module_exit(stock_exit);

MODULE_DESCRIPTION("Keeps asking ib_sa for a path");
MODULE_LICENSE("GPL");
