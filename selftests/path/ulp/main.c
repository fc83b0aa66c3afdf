// SPDX-License-Identifier: GPL-2.0
/* Parses and dispatches commands, and prints their results. */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/seq_buf.h>
#include <rdma/ib_addr.h>

#include "asker.h"

struct ib_sa_client asker_sa_client;

static DEFINE_MUTEX(command_lock);
static DEFINE_MUTEX(print_lock);
static char text[2][SZ_16K];
static struct seq_buf streams[2];
static struct dentry *directory;

void asker_print(enum stream stream, const char *format, ...)
{
	va_list arguments;
	char line[384];

	va_start(arguments, format);
	vscnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	guard(mutex)(&print_lock);
	seq_buf_puts(&streams[stream], line);
}

/* Not every kernel has CONFIG_SYMBOLIC_ERRNAME. */
const char *asker_error_name(int error)
{
#define NAME(code) { code, "-" #code }
	static const struct {
		int code;
		const char *name;
	} names[] = {
		NAME(EADDRNOTAVAIL), NAME(EAGAIN), NAME(EBUSY), NAME(ECANCELED),
		NAME(EHOSTUNREACH), NAME(EINTR), NAME(EINVAL), NAME(EIO), NAME(ENETDOWN),
		NAME(ENETRESET), NAME(ENETUNREACH), NAME(ENODEV), NAME(ENOENT), NAME(ENOMEM),
		NAME(EOPNOTSUPP), NAME(ESRCH), NAME(ETIMEDOUT),
	};
#undef NAME
	int i;

	for (i = 0; i < ARRAY_SIZE(names); i++)
		if (names[i].code == -error)
			return names[i].name;
	return "-unexpected";
}

/* Prints the record with saquery's field names, and after a "|" what Ferry adds. */
void asker_print_path(enum stream stream, int status, const struct ferry_path *path)
{
	const struct sa_path_rec *rec;
	bool is_roce;

	if (status) {
		asker_print(stream, "%s\n", asker_error_name(status));
		return;
	}
	rec = &path->rec;
	is_roce = rec->rec_type != SA_PATH_REC_TYPE_IB;
	asker_print(stream, "service_id=0x%016llx dgid=%pI6c sgid=%pI6c dlid=%u slid=%u ",
		    be64_to_cpu(rec->service_id), &rec->dgid, &rec->sgid,
		    is_roce ? 0 : be16_to_cpu(rec->ib.dlid),
		    is_roce ? 0 : be16_to_cpu(rec->ib.slid));
	asker_print(stream, "hop_flow_raw=0x%X tclass=0x%X num_path_revers=0x%X pkey=0x%X ",
		    be32_to_cpu(rec->flow_label) << 8 | rec->hop_limit, rec->traffic_class,
		    rec->reversible << 7 | rec->numb_path, be16_to_cpu(rec->pkey));
	asker_print(stream, "qos_class=0x%X sl=0x%X mtu=0x%X rate=0x%X pkt_life=0x%X preference=0x%X",
		    be16_to_cpu(rec->qos_class), rec->sl, rec->mtu_selector << 6 | rec->mtu,
		    rec->rate_selector << 6 | rec->rate,
		    rec->packet_life_time_selector << 6 | rec->packet_life_time, rec->preference);
	if (is_roce)
		asker_print(stream, " type=%u resolved=%u dmac=%pM", rec->rec_type,
			    rec->roce.route_resolved, rec->roce.dmac);
	asker_print(stream, " | dev=%s ifindex=%d wire=%u source=%u stale=%u\n",
		    path->device ? dev_name(&path->device->dev) : "none", path->ifindex,
		    path->wire, path->source, path->flags & FERRY_PATH_STALE);
}

/* All RDMA devices, so that a script can name one. */
static DEFINE_XARRAY(devices);

static int add_device(struct ib_device *device)
{
	return xa_insert(&devices, device->index, device, GFP_KERNEL);
}

static void remove_device(struct ib_device *device, void *data)
{
	xa_erase(&devices, device->index);
}

static struct ib_client client = {
	.name = KBUILD_MODNAME,
	.add = add_device,
	.remove = remove_device,
};

static int parse_device(const char *name, struct ferry_path_query *query)
{
	unsigned long index;

	query->port = 1;
	xa_for_each(&devices, index, query->device)
		if (!strcmp(dev_name(&query->device->dev), name))
			return 0;
	return -ENODEV;
}

static int parse_gid(const char *value, union ib_gid *gid)
{
	struct ferry_dest dest;
	int err = ferry_dest_parse(value, &dest);

	if (dest.type == FERRY_DEST_IPV4)
		ipv6_addr_set_v4mapped(dest.ipv4, (struct in6_addr *)gid);
	else
		*gid = dest.gid;
	return err;
}

/* The value is a file descriptor, by which the script holds the namespace. */
static int parse_net(const char *value, struct ferry_path_query *query)
{
	struct net *net;
	int fd;

	if (kstrtoint(value, 0, &fd))
		return -EINVAL;
	net = get_net_ns_by_fd(fd);
	if (IS_ERR(net))
		return PTR_ERR(net);
	query->net = net;
	put_net(net);
	return 0;
}

static int parse_pair(const char *key, const char *value, struct command *command)
{
	static const char *const vias[] = {
		"lookup", "sync", "resolve", "rec_get", "ib_sa", "rdma_cm", "mix"
	};
	static const char *const contexts[] = { "process", "softirq", "hardirq", "rtnl" };
	struct ferry_path_query *query = &command->query;
	int index;

	if (!strcmp(key, "to"))
		return ferry_dest_parse(value, &query->dest);
	if (!strcmp(key, "from"))
		return parse_gid(value, &query->sgid);
	if (!strcmp(key, "dev"))
		return parse_device(value, query);
	if (!strcmp(key, "net"))
		return parse_net(value, query);
	if (!strcmp(key, "pkey"))
		return kstrtou16(value, 0, &query->pkey);
	if (!strcmp(key, "service"))
		return kstrtou64(value, 0, &query->service_id);
	if (!strcmp(key, "qos"))
		return kstrtou16(value, 0, &query->qos_class);
	if (!strcmp(key, "tclass"))
		return kstrtou8(value, 0, &query->traffic_class);
	if (!strcmp(key, "reversible"))
		return kstrtou32(value, 0, &query->flags);
	if (!strcmp(key, "timeout"))
		return kstrtou32(value, 0, &command->timeout_ms);
	if (!strcmp(key, "count"))
		return kstrtou32(value, 0, &command->count);
	if (!strcmp(key, "gid_step"))
		return kstrtou32(value, 0, &command->gid_step);
	if (!strcmp(key, "service_step"))
		return kstrtou32(value, 0, &command->service_step);
	if (!strcmp(key, "sl"))
		return kstrtoint(value, 0, &command->sl);
	if (!strcmp(key, "via")) {
		index = match_string(vias, ARRAY_SIZE(vias), value);
		command->via = index;
	} else if (!strcmp(key, "context")) {
		index = match_string(contexts, ARRAY_SIZE(contexts), value);
		command->context = index;
	} else {
		index = -EINVAL;
	}
	return min(index, 0);
}

static int verb_clear(const struct command *command)
{
	guard(mutex)(&print_lock);
	seq_buf_clear(&streams[LOG]);
	return 0;
}

static const struct {
	const char *name;
	int (*run)(const struct command *command);
} verbs[] = {
	{ "ask", verb_ask }, { "failed", verb_failed }, { "warm", verb_warm },
	{ "start", verb_start }, { "finish", verb_finish }, { "cancel", verb_cancel },
	{ "watch", verb_watch }, { "subscribe", verb_subscribe }, { "join", verb_join },
	{ "stop", verb_stop }, { "race", verb_race }, { "misuse", verb_misuse },
	{ "clear", verb_clear },
};

static ssize_t command_write(struct file *file, const char __user *user, size_t size, loff_t *at)
{
	char *line __free(kfree) = memdup_user_nul(user, size);
	struct command command = {
		.query = { .size = sizeof(command.query) },
		.via = VIA_SYNC,
		.timeout_ms = 60000,
		.count = 1,
		.sl = -1,
	};
	char *rest, *verb, *value;
	int i, err;

	if (IS_ERR(line))
		return PTR_ERR(line);
	rest = strim(line);
	verb = strsep(&rest, " ");
	while ((value = strsep(&rest, " "))) {
		const char *key = strsep(&value, "=");

		err = value ? parse_pair(key, value, &command) : -EINVAL;
		if (err)
			return err;
	}
	guard(mutex)(&command_lock);
	scoped_guard(mutex, &print_lock)
		seq_buf_clear(&streams[OUTPUT]);
	for (i = 0; i < ARRAY_SIZE(verbs); i++)
		if (!strcmp(verb, verbs[i].name))
			return verbs[i].run(&command) ?: size;
	return -ENOENT;
}

static const struct file_operations command_fops = {
	.owner = THIS_MODULE,
	.write = command_write,
};

static int text_show(struct seq_file *file, void *unused)
{
	struct seq_buf *stream = file->private;

	guard(mutex)(&print_lock);
	seq_write(file, stream->buffer, seq_buf_used(stream));
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(text);

static int __init asker_init(void)
{
	int err = ib_register_client(&client);

	if (err)
		return err;
	ib_sa_register_client(&asker_sa_client);
	seq_buf_init(&streams[OUTPUT], text[OUTPUT], sizeof(text[OUTPUT]));
	seq_buf_init(&streams[LOG], text[LOG], sizeof(text[LOG]));
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("command", 0200, directory, NULL, &command_fops);
	debugfs_create_file("output", 0400, directory, &streams[OUTPUT], &text_fops);
	debugfs_create_file("log", 0400, directory, &streams[LOG], &text_fops);
	return 0;
}
module_init(asker_init);

static void __exit asker_exit(void)
{
	debugfs_remove(directory);
	verb_stop(NULL);
	verb_cancel(NULL);
	verb_finish(NULL);
	ib_sa_unregister_client(&asker_sa_client);
	ib_unregister_client(&client);
	xa_destroy(&devices);
}
module_exit(asker_exit);

MODULE_DESCRIPTION("Asks Ferry's path service on behalf of a test");
MODULE_LICENSE("GPL");
