// SPDX-License-Identifier: GPL-2.0
/*
 * Creates streams and runs their rounds. The debugfs file "control" takes these commands:
 *
 *   open NAME CONTENDER SIZE DEPTH FROM TO [CPU]
 *   close NAME
 *   warm NAME DEPTH MS		a round that checks every byte
 *   run NAME DEPTH MS		a timed round
 *   pair NAME NAME MS		a round of two streams at once, each with a CPU
 *   start NAME DEPTH		a round that lasts until "stop"
 *   stop NAME
 *
 * FROM and TO are ADDRESS[,ADDRESS][@FD], where the writer has the network
 * namespace open as FD. After a round, the file reads as its messages, its
 * nanoseconds, its longest gap between confirmations, its median round trip, and
 * the 99th percentile of all the stream's rounds. Only "run" times round trips.
 * After "pair", the messages and nanoseconds are those of both streams together.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/debugfs.h>
#include <linux/module.h>
#include <net/net_namespace.h>
#include <rdma/ib.h>
#include <rdma/rdma_cm.h>

#include "bench.h"

static const struct contender *contenders[] = {
	NULL, /* for bench_set_extra_contender() */
	&ferry_contender, &ferry_request_contender, &rds_contender,
	&ferry_atomic_contender, &ferry_pipeline_contender, &ferry_pieces_contender,
	&send_softirq_contender, &send_workqueue_contender,
	&write_softirq_contender, &write_workqueue_contender,
};

static DEFINE_MUTEX(lock);
static LIST_HEAD(streams);
static u16 next_port = 17000;
static char result[128];
static struct dentry *directory;

void bench_set_extra_contender(const struct contender *contender)
{
	guard(mutex)(&lock);
	contenders[0] = contender;
}
EXPORT_SYMBOL_GPL(bench_set_extra_contender);

void endpoint_to_sockaddr(const struct endpoint *endpoint, u32 path, u16 port, struct sockaddr_storage *out)
{
	const struct ferry_dest *addr = &endpoint->addrs[path];
	struct sockaddr_in *ip = (void *)out;
	struct sockaddr_ib *ib = (void *)out;

	memset(out, 0, sizeof(*out));
	if (addr->type == FERRY_DEST_IPV4) {
		ip->sin_family = AF_INET;
		ip->sin_addr.s_addr = addr->ipv4;
		ip->sin_port = htons(port);
	} else {
		ib->sib_family = AF_IB;
		ib->sib_pkey = cpu_to_be16(IB_DEFAULT_PKEY_FULL);
		ib->sib_sid = cpu_to_be64(RDMA_IB_IP_PS_TCP | port);
		ib->sib_sid_mask = cpu_to_be64(U64_MAX);
		memcpy(&ib->sib_addr, &addr->gid, sizeof(addr->gid));
	}
}
EXPORT_SYMBOL_GPL(endpoint_to_sockaddr);

static int endpoint_parse(struct endpoint *endpoint, char *text)
{
	struct net *net;
	char *addrs;
	int fd;

	strscpy(endpoint->text, text);
	for (addrs = strsep(&text, "@"); addrs; endpoint->paths++)
		if (endpoint->paths == PATHS_MAX ||
		    ferry_dest_parse(strsep(&addrs, ","), &endpoint->addrs[endpoint->paths]) ||
		    endpoint->addrs[endpoint->paths].type == FERRY_DEST_NAME)
			return -EINVAL;
	if (text && kstrtoint(text, 10, &fd))
		return -EINVAL;
	net = text ? get_net_ns_by_fd(fd) : get_net(&init_net);
	if (IS_ERR(net))
		return PTR_ERR(net);
	endpoint->net = net;
	return 0;
}

static void stream_destroy(struct stream *stream)
{
	stream_fail(stream, -ESHUTDOWN);
	cancel_work_sync(&stream->first_pump);
	if (stream->state)
		stream->contender->close(stream);
	if (stream->contender && stream->contender->owner != THIS_MODULE)
		module_put(stream->contender->owner);
	if (stream->from.net)
		put_net(stream->from.net);
	if (stream->to.net)
		put_net(stream->to.net);
	list_del(&stream->link);
	buffers_free(stream->sources, stream->slots);
	kfree(stream->sent_ns);
	kfree(stream->state);
	kvfree(stream);
}

static const struct contender *get_contender(const char *name)
{
	u32 i;

	for (i = 0; i < ARRAY_SIZE(contenders); i++) {
		const struct contender *found = contenders[i];

		if (found && !strcmp(found->name, name))
			return found->owner == THIS_MODULE || try_module_get(found->owner) ? found : NULL;
	}
	return NULL;
}

static int stream_connect(struct stream *stream, char **words)
{
	stream->contender = get_contender(words[0]);
	if (!stream->contender || kstrtou32(words[1], 0, &stream->size) ||
	    kstrtou32(words[2], 0, &stream->slots) || endpoint_parse(&stream->from, words[3]) ||
	    endpoint_parse(&stream->to, words[4]) || stream->from.paths != stream->to.paths)
		return -EINVAL;
	if (stream->size < HEAD_SIZE || stream->size > FERRY_BULK_MAX ||
	    stream->size % sizeof(u64) || !is_power_of_2(stream->slots) ||
	    stream->slots > DEPTH_MAX)
		return -ERANGE;
	if (words[5] && (kstrtoint(words[5], 0, &stream->cpu) || stream->cpu < 0 ||
			 stream->cpu >= nr_cpu_ids || !cpu_online(stream->cpu)))
		return -ENXIO;

	stream->sources = buffers_alloc(stream->slots, stream->size, stream->contender->in_pieces);
	stream->sent_ns = kzalloc_objs(*stream->sent_ns, stream->slots);
	if (stream->sources && stream->sent_ns)
		stream->state = kzalloc(stream->contender->state_size, GFP_KERNEL);
	return stream->state ? stream->contender->open(stream) : -ENOMEM;
}

static int stream_create(const char *name, char **words)
{
	struct stream *stream = kvzalloc_obj(*stream);
	int err;

	if (!stream)
		return -ENOMEM;
	strscpy(stream->name, name);
	stream->port = next_port++;
	stream_init(stream);
	list_add(&stream->link, &streams);
	err = stream_connect(stream, words);
	if (err)
		stream_destroy(stream);
	return err;
}

static int stream_finish(struct stream *stream)
{
	int err = stream_wait(stream);

	if (err) {
		pr_err("%s: %pe with %u sent, %u received and %u confirmed\n", stream->name,
		       ERR_PTR(err), stream->sent, atomic_read(&stream->received),
		       stream->confirmed);
		stream_fail(stream, err);
		return err;
	}
	snprintf(result, sizeof(result), "%u %llu %llu %llu %llu\n", stream->sent - stream->first,
		 stream->confirmed_ns - stream->began_ns, stream->longest_gap_ns,
		 histogram_percentile(&stream->round, 50),
		 histogram_percentile(&stream->all_rounds, 99));
	return 0;
}

static struct stream *stream_find(const char *name)
{
	struct stream *stream;

	list_for_each_entry(stream, &streams, link)
		if (!strcmp(stream->name, name))
			return stream;
	return NULL;
}

static int run_pair(struct stream *one, struct stream *other, const char *length)
{
	u32 ms;
	int err;

	if (!other || other == one || one->cpu < 0 || other->cpu < 0 ||
	    kstrtou32(length, 0, &ms) || !ms)
		return -EINVAL;
	if (!one->is_over || !other->is_over)
		return -EBUSY;

	/* The first stream must not take this CPU before the second has started. */
	scoped_guard(preempt) {
		stream_start(one, one->slots, ms, false);
		stream_start(other, other->slots, ms, false);
	}
	err = stream_finish(one) ?: stream_finish(other);
	if (!err)
		snprintf(result, sizeof(result), "%u %llu 0 0 0\n",
			 one->sent - one->first + other->sent - other->first,
			 max(one->confirmed_ns, other->confirmed_ns) - one->began_ns);
	return err;
}

static int execute(int count, char **words)
{
	struct stream *stream = count > 1 ? stream_find(words[1]) : NULL;
	u32 depth, ms = 0;

	if ((count == 7 || count == 8) && !strcmp(words[0], "open"))
		return stream ? -EEXIST : stream_create(words[1], words + 2);
	if (!stream)
		return -ENOENT;
	if (count == 2 && !strcmp(words[0], "close")) {
		stream_destroy(stream);
		return 0;
	}
	if (count == 2 && !strcmp(words[0], "stop")) {
		stream_stop(stream);
		return stream_finish(stream);
	}
	if (count == 4 && !strcmp(words[0], "pair"))
		return run_pair(stream, stream_find(words[2]), words[3]);

	if (count < 3 || kstrtou32(words[2], 0, &depth) || !is_power_of_2(depth) ||
	    depth > stream->slots)
		return -EINVAL;
	if (!stream->is_over)
		return -EBUSY;
	if (count == 3 && !strcmp(words[0], "start")) {
		stream_start(stream, depth, 0, false);
		return 0;
	}
	if (count != 4 || kstrtou32(words[3], 0, &ms) || !ms ||
	    (strcmp(words[0], "run") && strcmp(words[0], "warm")))
		return -EINVAL;
	stream_start(stream, depth, ms, !strcmp(words[0], "warm"));
	return stream_finish(stream);
}

static ssize_t control_write(struct file *file, const char __user *user, size_t size, loff_t *at)
{
	char *line __free(kfree) = memdup_user_nul(user, size);
	char **words;
	int count, err;

	if (IS_ERR(line))
		return PTR_ERR(line);
	words = argv_split(GFP_KERNEL, line, &count);
	if (!words)
		return -ENOMEM;
	scoped_guard(mutex, &lock)
		err = execute(count, words);
	argv_free(words);
	return err ?: size;
}

static ssize_t control_read(struct file *file, char __user *user, size_t size, loff_t *at)
{
	guard(mutex)(&lock);
	return simple_read_from_buffer(user, size, at, result, strlen(result));
}

static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.read = control_read,
	.write = control_write,
};

static int __init bench_init(void)
{
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file("control", 0600, directory, NULL, &control_fops);
	return 0;
}
module_init(bench_init);

static void __exit bench_exit(void)
{
	struct stream *stream, *next;

	debugfs_remove(directory);
	list_for_each_entry_safe(stream, next, &streams, link)
		stream_destroy(stream);
}
module_exit(bench_exit);

MODULE_DESCRIPTION("Times Ferry's message service and its contenders");
MODULE_LICENSE("GPL");
