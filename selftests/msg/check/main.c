// SPDX-License-Identifier: GPL-2.0
/* Loads the module, and dispatches the commands that are written to the file "control". */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/uaccess.h>

#include "check.h"

struct dentry *check_ends_dir;
struct workqueue_struct *check_wq, *check_cpu_wq;

static struct dentry *check_dir;
static DEFINE_MUTEX(command_lock);
static int last_errno;
static atomic_t violations;

/* Logs and counts a broken promise of Ferry's, which makes the next "reset" fail. */
void violation(struct check_end *end, const char *format, ...)
{
	struct va_format text = { .fmt = format };
	va_list values;

	atomic_inc(&violations);
	counter_add(end, C_VIOLATIONS, 1);
	va_start(values, format);
	text.va = &values;
	pr_err_ratelimited("%s: %pV\n", end->name, &text);
	va_end(values);
}

static int reset(void)
{
	clients_remove_all();
	ends_free_all();
	return atomic_xchg(&violations, 0) ? CHECK_MISMATCH : 0;
}

static int command_reset(struct check_args *args)
{
	return args_bad(args) ? CHECK_BAD_COMMAND : reset();
}

static const struct command {
	const char *verb;
	int (*run)(struct check_args *args);
	/* Instead of @run, for a command that needs the end's channel to stay open. */
	int (*run_on)(struct check_end *end, struct check_args *args);
} commands[] = {
	{ "node", command_node },
	{ "destroy", command_destroy },
	{ "client", command_client },
	{ "unregister", command_unregister },
	{ "listen", command_listen },
	{ "unlisten", command_unlisten },
	{ "connect", command_connect },
	{ "close", command_close },
	{ "linger", command_linger },
	{ "abort", command_abort },
	{ "watch", command_watch },
	{ "unwatch", command_unwatch },
	{ "wake", command_wake },
	{ "wait", command_wait },
	{ "verify", command_verify },
	{ "reset", command_reset },
	{ "set", .run_on = command_set },
	{ "reconnect", .run_on = command_reconnect },
	{ "shutdown", .run_on = command_shutdown },
	{ "has", .run_on = command_has },
	{ "charge", .run_on = command_charge },
	{ "start", .run_on = command_start },
	{ "stop", .run_on = command_stop },
	{ "cancel", .run_on = command_cancel },
	{ "export", .run_on = command_export },
	{ "revoke", .run_on = command_revoke },
	{ "misuse", .run_on = command_misuse },
};

static int run_on_end(const struct command *command, struct check_args *args)
{
	struct check_end *end = end_find(args->name);

	if (!end)
		return CHECK_BAD_COMMAND;
	guard(mutex)(&end->handle_lock);
	if (atomic_read(&end->closing))
		return CHECK_BAD_COMMAND;
	return command->run_on(end, args);
}

static int run(char *line)
{
	const char *verb = strsep(&line, " ");
	struct check_args args;

	if (args_parse(&args, line))
		return CHECK_BAD_COMMAND;
	for (int i = 0; i < ARRAY_SIZE(commands); i++) {
		const struct command *command = &commands[i];

		if (!strcmp(command->verb, verb))
			return command->run ? command->run(&args) : run_on_end(command, &args);
	}
	return CHECK_BAD_COMMAND;
}

static ssize_t control_write(struct file *file, const char __user *from, size_t len, loff_t *pos)
{
	char *text, *rest;
	int error = 0;

	if (len >= PAGE_SIZE)
		return CHECK_BAD_COMMAND;
	text = memdup_user_nul(from, len);
	if (IS_ERR(text))
		return PTR_ERR(text);

	scoped_guard(mutex, &command_lock) {
		for (rest = text; rest && !error;)
			error = run(strim(strsep(&rest, ";")));
		last_errno = -error;
	}
	kfree(text);
	return error ?: len;
}

static ssize_t control_read(struct file *file, char __user *to, size_t len, loff_t *pos)
{
	char text[16];

	return simple_read_from_buffer(to, len, pos, text,
				       scnprintf(text, sizeof(text), "%d\n", last_errno));
}

static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.read = control_read,
	.write = control_write,
};

static int __init check_init(void)
{
	/* Ferry's callbacks wait for these workqueues, and may run during memory reclaim. */
	check_wq = alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND | WQ_MEM_RECLAIM, 0);
	if (!check_wq)
		return -ENOMEM;
	check_cpu_wq = alloc_workqueue(KBUILD_MODNAME "_cpu", WQ_PERCPU | WQ_MEM_RECLAIM, 0);
	if (!check_cpu_wq) {
		destroy_workqueue(check_wq);
		return -ENOMEM;
	}
	check_dir = debugfs_create_dir(KBUILD_MODNAME, NULL);
	check_ends_dir = debugfs_create_dir("ends", check_dir);
	debugfs_create_file("control", 0600, check_dir, NULL, &control_fops);
	return 0;
}

static void __exit check_exit(void)
{
	/* No script can read the result any more, so a warning has to fail the test. */
	WARN(reset(), "Ferry broke a promise\n");
	debugfs_remove(check_dir);
	destroy_workqueue(check_cpu_wq);
	destroy_workqueue(check_wq);
}

module_init(check_init);
module_exit(check_exit);
MODULE_DESCRIPTION("Checks the promises of Ferry's message service");
MODULE_LICENSE("GPL");
