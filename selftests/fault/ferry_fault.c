// SPDX-License-Identifier: GPL-2.0
/*
 * Commits the fault that the parameter "kind" names, as the module loads. checkers.sh and runner.sh
 * in scripts/tests/ use it to show that the test harness notices.
 */

#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/slab.h>
#include <linux/string.h>

static char *kind = "";
module_param(kind, charp, 0);
MODULE_PARM_DESC(kind, "warning, use-after-free, lock-order or leak");

static void use_after_free(void)
{
	char *object = kmalloc(64, GFP_KERNEL);
	char *stale = object;

	if (!object)
		return;
	OPTIMIZER_HIDE_VAR(stale);
	kfree(object);
	pr_info("a freed object holds %d\n", *stale);
}

static void lock_both(struct mutex *first, struct mutex *second)
{
	mutex_lock(first);
	mutex_lock(second);
	mutex_unlock(second);
	mutex_unlock(first);
}

static void invert_lock_order(void)
{
	static DEFINE_MUTEX(a);
	static DEFINE_MUTEX(b);

	lock_both(&a, &b);
	lock_both(&b, &a);
}

/* Leaks many objects: stale pointers on stacks and in SLUB's sheaves hide a few from kmemleak. */
static noinline void leak(void)
{
	for (int i = 0; i < 2048; i++) {
		void *object = kzalloc(200, GFP_KERNEL);

		barrier_data(object);
	}
}

static int __init ferry_fault_init(void)
{
	if (!strcmp(kind, "warning"))
		WARN(1, "a warning on request\n");
	else if (!strcmp(kind, "use-after-free"))
		use_after_free();
	else if (!strcmp(kind, "lock-order"))
		invert_lock_order();
	else if (!strcmp(kind, "leak"))
		leak();
	else
		return -EINVAL;
	return 0;
}

static void __exit ferry_fault_exit(void)
{
}

module_init(ferry_fault_init);
module_exit(ferry_fault_exit);
MODULE_DESCRIPTION("Faults for testing Ferry's test harness");
MODULE_LICENSE("GPL");
