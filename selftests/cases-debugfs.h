/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The debugfs files through which check_cases and run_case, in lib/system.sh, drive a module. In a
 * directory of the module's name, "cases" lists the cases, and writing a name to "run" runs that
 * case in the writer's task. One file of the module includes this header, and defines run_case().
 */
#ifndef SELFTESTS_CASES_DEBUGFS_H
#define SELFTESTS_CASES_DEBUGFS_H

#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/signal.h>

/* Returns 0 if the case passes. */
static int run_case(const struct test_case *test);

/*
 * Blocks signals: the shell's SIGCHLD would cut short an interruptible wait, as in siw's connect.
 */
static int run_with_signals_blocked(const struct test_case *test)
{
	sigset_t blocked, before;
	int error;

	siginitsetinv(&blocked, sigmask(SIGKILL));
	sigprocmask(SIG_BLOCK, &blocked, &before);
	error = run_case(test);
	sigprocmask(SIG_SETMASK, &before, NULL);
	return error;
}

static ssize_t run_write(struct file *file, const char __user *text, size_t size, loff_t *offset)
{
	char *name __free(kfree) = memdup_user_nul(text, size);
	const struct test_case *const *group = file->private_data;
	const struct test_case *test;

	if (IS_ERR(name))
		return PTR_ERR(name);

	for (; *group; group++)
		for (test = *group; test->name; test++)
			if (sysfs_streq(name, test->name))
				return run_with_signals_blocked(test) ?: size;
	return -ENOENT;
}

static const struct file_operations run_fops = {
	.owner = THIS_MODULE,
	.open = simple_open,
	.write = run_write,
};

static int cases_show(struct seq_file *file, void *unused)
{
	const struct test_case *const *group;
	const struct test_case *test;

	for (group = file->private; *group; group++)
		for (test = *group; test->name; test++)
			if (!test->unlisted)
				seq_printf(file, "%s\n", test->name);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(cases);

/* Creates the files. @groups ends with NULL. Pass the result to debugfs_remove(). */
static struct dentry *cases_publish(const struct test_case **groups)
{
	struct dentry *dir = debugfs_create_dir(KBUILD_MODNAME, NULL);

	debugfs_create_file("cases", 0400, dir, groups, &cases_fops);
	debugfs_create_file("run", 0200, dir, groups, &run_fops);
	return dir;
}

#endif /* SELFTESTS_CASES_DEBUGFS_H */
