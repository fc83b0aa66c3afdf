// SPDX-License-Identifier: GPL-2.0
/* Loads the module, finds softib1 and softib2, and gives each case a rig between them. */
#include "check.h"
#include "../../cases-debugfs.h"

static ushort pkey = IB_DEFAULT_PKEY_FULL;
module_param(pkey, ushort, 0644);
MODULE_PARM_DESC(pkey, "The partition to connect in");

static const struct test_case *groups[] = {
	transport_cases, key_cases, queue_cases, cm_cases, mad_cases, cpu_cases, limit_cases, NULL
};

static const char *const device_names[] = { "softib1", "softib2" };
static struct ib_device *devices[ARRAY_SIZE(device_names)];
/* Keeps the devices while a case runs. */
static DEFINE_MUTEX(devices_lock);
static struct dentry *root;

static int run_case(const struct test_case *test)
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

	root = cases_publish(groups);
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
