// SPDX-License-Identifier: GPL-2.0
/*
 * Runs the cases between softib1 and softib2. In softib_check/ under debugfs,
 * "cases" names those that need only an active subnet, and writing a name to
 * "run" runs that case. The write fails, and the log says why, if it does.
 */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/seq_file.h>

#include "check.h"

static ushort pkey = IB_DEFAULT_PKEY_FULL;
module_param(pkey, ushort, 0644);
MODULE_PARM_DESC(pkey, "The partition to connect in");

static const struct check_case *const groups[] = {
	transport_cases, key_cases, queue_cases, cm_cases,
};

static const char *const device_names[] = { "softib1", "softib2" };
static struct ib_device *devices[ARRAY_SIZE(device_names)];
/* Keeps the devices while a case runs. */
static DEFINE_MUTEX(devices_lock);
static struct dentry *root;

static int run_case(const struct check_case *test)
{
	static struct rig rig;
	int err;

	guard(mutex)(&devices_lock);
	if (!devices[0] || !devices[1])
		return -ENODEV;

	err = rig_init(&rig, devices[0], devices[1], pkey);
	if (!err && !test->run(&rig))
		err = -EPROTO;
	rig_destroy(&rig);
	return err;
}

static ssize_t run_write(struct file *file, const char __user *text, size_t size, loff_t *offset)
{
	char *name __free(kfree) = memdup_user_nul(text, size);
	const struct check_case *test;
	int i;

	if (IS_ERR(name))
		return PTR_ERR(name);

	for (i = 0; i < ARRAY_SIZE(groups); i++)
		for (test = groups[i]; test->name; test++)
			if (sysfs_streq(name, test->name))
				return run_case(test) ?: size;
	return -ENOENT;
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.write = run_write,
};

static int cases_show(struct seq_file *file, void *unused)
{
	const struct check_case *test;
	int i;

	for (i = 0; i < ARRAY_SIZE(groups); i++)
		for (test = groups[i]; test->name; test++)
			if (!test->needs_fault)
				seq_printf(file, "%s\n", test->name);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(cases);

static struct ib_client client;

static int add_device(struct ib_device *device)
{
	int i = match_string(device_names, ARRAY_SIZE(device_names), dev_name(&device->dev));

	if (i < 0)
		return -EOPNOTSUPP;

	guard(mutex)(&devices_lock);
	devices[i] = device;
	ib_set_client_data(device, &client, &devices[i]);
	return 0;
}

static void remove_device(struct ib_device *device, void *slot)
{
	guard(mutex)(&devices_lock);
	*(struct ib_device **)slot = NULL;
}

static struct ib_client client = {
	.name = KBUILD_MODNAME,
	.add = add_device,
	.remove = remove_device,
};

static int __init check_init(void)
{
	int err = ib_register_client(&client);

	if (err)
		return err;

	root = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("cases", 0400, root, NULL, &cases_fops);
	debugfs_create_file("run", 0200, root, NULL, &run_fops);
	return 0;
}
module_init(check_init);

static void __exit check_exit(void)
{
	debugfs_remove(root);
	ib_unregister_client(&client);
}
module_exit(check_exit);

MODULE_DESCRIPTION("Checks of softib's reliable connections");
MODULE_LICENSE("GPL");
