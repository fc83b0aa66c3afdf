// SPDX-License-Identifier: GPL-2.0
/* Proves that each invalid call fails with its errno, and that a call just within a limit works. */

#include <linux/err.h>
#include <linux/mm.h>
#include <linux/vmalloc.h>

#include "check.h"

#define TOO_LONG	"a-name-of-exactly-32-characters!"
static_assert(sizeof(TOO_LONG) == FERRY_SERVICE_MAX + 1);

static void expect_errno(struct check_end *end, int line, long result, int expected)
{
	if (result != expected)
		violation(end, "%s:%d gave %ld, not %d", __FILE__, line, result, expected);
}

#define EXPECT(end, call, expected)	expect_errno(end, __LINE__, call, expected)

/* Each is a valid structure, in which the arguments override some members. */
#define NODE(...)	(&(struct ferry_node_attr){ .size = sizeof(struct ferry_node_attr), \
	.name = "misuse", .addrs = addrs, .num_addrs = 1, __VA_ARGS__ })
#define CLIENT(...)	(&(struct ferry_client_attr){ .size = sizeof(struct ferry_client_attr), \
	.name = "misuse", __VA_ARGS__ })
#define LISTEN(...)	(&(struct ferry_listen_attr){ .size = sizeof(struct ferry_listen_attr), \
	.service = "misuse", .ops = &noop_ops, __VA_ARGS__ })
#define CONNECT(...)	(&(struct ferry_connect_attr){ .size = sizeof(struct ferry_connect_attr), \
	.dest = &end->peer, .service = "misuse", .ops = &noop_ops, __VA_ARGS__ })
#define WATCH(...)	(&(struct ferry_peer_watch_attr){ .size = sizeof(struct ferry_peer_watch_attr), \
	.dest = &end->peer, .event = noop_event, __VA_ARGS__ })
#define SERVICE(...)	(&(struct ferry_service_watch_attr){ \
	.size = sizeof(struct ferry_service_watch_attr), .dest = &end->peer, .service = "misuse", \
	.changed = noop_changed, __VA_ARGS__ })
#define OP(...)		(&(struct ferry_op){ .size = sizeof(struct ferry_op), \
	.done = never_done, __VA_ARGS__ })

__diag_push();
__diag_ignore_all("-Woverride-init", "each call overrides a member of a good structure");

static int noop_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	return 0;
}

static void noop_disconnected(struct ferry_channel *channel, void *context, int error)
{
}

static void noop_event(void *context, enum ferry_peer_event event,
		       const struct ferry_peer_info *peer)
{
}

static void noop_changed(void *context, int status, const struct ferry_peer_info *peer)
{
}

/* Only the callbacks that are required. */
static const struct ferry_channel_ops noop_ops = {
	.size = sizeof(noop_ops),
	.recv = noop_recv,
	.disconnected = noop_disconnected,
};

static void never_done(struct ferry_channel *channel, struct ferry_op *op)
{
	WARN(1, "an operation that had to be refused has completed\n");
}

static long try_node(const struct ferry_node_attr *attr)
{
	struct ferry_node *node = ferry_node_create(attr);

	if (!IS_ERR(node))
		ferry_node_destroy(node);
	return PTR_ERR_OR_ZERO(node);
}

static long try_client(const struct ferry_client_attr *attr)
{
	struct ferry_client *client = ferry_client_register(attr);

	if (!IS_ERR(client))
		ferry_client_unregister(client);
	return PTR_ERR_OR_ZERO(client);
}

static long try_listen(struct check_end *end, const struct ferry_listen_attr *attr)
{
	struct ferry_listener *listener = ferry_listen(end->client, attr);

	if (!IS_ERR(listener))
		ferry_unlisten(listener);
	return PTR_ERR_OR_ZERO(listener);
}

static long try_connect(struct check_end *end, const struct ferry_connect_attr *attr)
{
	struct ferry_channel *channel = ferry_connect(end->client, attr);

	if (!IS_ERR(channel))
		ferry_close(channel);
	return PTR_ERR_OR_ZERO(channel);
}

static long try_watch(struct check_end *end, const struct ferry_peer_watch_attr *attr)
{
	struct ferry_peer_watch *watch = ferry_peer_watch(end->client, attr);

	if (!IS_ERR(watch))
		ferry_peer_unwatch(watch);
	return PTR_ERR_OR_ZERO(watch);
}

static long try_service(struct check_end *end, const struct ferry_service_watch_attr *attr)
{
	struct ferry_service_watch *watch = ferry_service_watch(end->client, attr);

	if (!IS_ERR(watch))
		ferry_service_unwatch(watch);
	return PTR_ERR_OR_ZERO(watch);
}

static noinline_for_stack void misuse_nodes(struct check_end *end)
{
	struct ferry_dest addrs[FERRY_NODE_ADDRS_MAX + 1];

	for (int i = 0; i < ARRAY_SIZE(addrs); i++)
		addrs[i] = (struct ferry_dest){ FERRY_DEST_IPV4, .ipv4 = htonl(0xc0000201 + i) };

	EXPECT(end, try_node(NODE(.num_addrs = FERRY_NODE_ADDRS_MAX)), 0);
	EXPECT(end, try_node(NODE(.num_addrs = FERRY_NODE_ADDRS_MAX + 1)), -EINVAL);
	EXPECT(end, try_node(NODE(.num_addrs = 0)), -EINVAL);
	EXPECT(end, try_node(NODE(.size = 8)), -EINVAL);
	EXPECT(end, try_node(NODE(.name = TOO_LONG)), -EINVAL);
	EXPECT(end, try_node(NODE(.port = U16_MAX + 1)), -EINVAL);
	addrs[0] = (struct ferry_dest){ FERRY_DEST_NAME, .name = "name" };
	EXPECT(end, try_node(NODE()), -EINVAL);
}

static noinline_for_stack void misuse_clients(struct check_end *end)
{
	struct {
		struct ferry_client_attr attr;
		u64 later;
	} newer = { *CLIENT(.size = sizeof(newer)) };

	EXPECT(end, try_client(CLIENT(.name = &TOO_LONG[1])), 0);
	EXPECT(end, try_client(CLIENT(.name = TOO_LONG)), -EINVAL);
	EXPECT(end, try_client(CLIENT(.name = "")), -EINVAL);
	EXPECT(end, try_client(CLIENT(.name = NULL)), -EINVAL);
	EXPECT(end, try_client(CLIENT(.size = 0)), -EINVAL);
	EXPECT(end, try_client(&newer.attr), 0);
	newer.later = 1;
	EXPECT(end, try_client(&newer.attr), -E2BIG);
}

static noinline_for_stack void misuse_listen(struct check_end *end)
{
	EXPECT(end, try_listen(end, LISTEN(.window = FERRY_WINDOW_MIN)), 0);
	EXPECT(end, try_listen(end, LISTEN(.window = FERRY_WINDOW_MIN - 1)), -EINVAL);
	EXPECT(end, try_listen(end, LISTEN(.window = FERRY_WINDOW_MAX)), 0);
	EXPECT(end, try_listen(end, LISTEN(.window = FERRY_WINDOW_MAX + 1)), -EINVAL);
	EXPECT(end, try_listen(end, LISTEN(.depth = FERRY_DEPTH_MAX)), 0);
	EXPECT(end, try_listen(end, LISTEN(.depth = FERRY_DEPTH_MAX + 1)), -EINVAL);
	EXPECT(end, try_listen(end, LISTEN(.flags = BIT_ULL(63))), -EINVAL);
	EXPECT(end, try_listen(end, LISTEN(.service = TOO_LONG)), -EINVAL);
	EXPECT(end, try_listen(end, LISTEN(.size = 8)), -EINVAL);
}

static noinline_for_stack void misuse_callbacks(struct check_end *end)
{
	struct ferry_channel_ops ops = noop_ops;

	EXPECT(end, try_listen(end, LISTEN(.ops = NULL)), -EINVAL);
	ops.disconnected = NULL;
	EXPECT(end, try_connect(end, CONNECT(.ops = &ops)), -EINVAL);
	ops = noop_ops;
	ops.get_buffer = check_get_buffer;
	EXPECT(end, try_connect(end, CONNECT(.ops = &ops)), -EINVAL);
	ops = noop_ops;
	ops.size = offsetof(struct ferry_channel_ops, eof);
	EXPECT(end, try_connect(end, CONNECT(.ops = &ops)), 0);
	ops.size--;
	EXPECT(end, try_connect(end, CONNECT(.ops = &ops)), -EINVAL);
}

static noinline_for_stack void misuse_connect(struct check_end *end)
{
	EXPECT(end, try_connect(end, CONNECT()), 0);
	EXPECT(end, try_connect(end, CONNECT(.dest = NULL)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.dest = &(struct ferry_dest){})), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.service = TOO_LONG)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.window = FERRY_WINDOW_MAX + 1)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.depth = FERRY_DEPTH_MAX + 1)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.port = U16_MAX + 1)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.reserved[4] = 1)), -EINVAL);
}

static noinline_for_stack void misuse_connect_data(struct check_end *end)
{
	const size_t older_size = offsetof(struct ferry_connect_attr, data);
	static const u8 data[FERRY_CONNECT_DATA_MAX + 1];

	EXPECT(end, try_connect(end, CONNECT(.data = data, .data_len = sizeof(data) - 1)), 0);
	EXPECT(end, try_connect(end, CONNECT(.data = data, .data_len = sizeof(data))), -EMSGSIZE);
	EXPECT(end, try_connect(end, CONNECT(.data_len = 1)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.reserved3 = 1)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.size = older_size, .data_len = U32_MAX)), 0);
}

static noinline_for_stack void misuse_service_watch(struct check_end *end)
{
	EXPECT(end, try_service(end, SERVICE()), 0);
	EXPECT(end, try_service(end, SERVICE(.dest = NULL)), -EINVAL);
	EXPECT(end, try_service(end, SERVICE(.service = NULL)), -EINVAL);
	EXPECT(end, try_service(end, SERVICE(.service = TOO_LONG)), -EINVAL);
	EXPECT(end, try_service(end, SERVICE(.changed = NULL)), -EINVAL);
	EXPECT(end, try_service(end, SERVICE(.port = U16_MAX + 1)), -EINVAL);
	EXPECT(end, try_service(end, SERVICE(.reserved = 1)), -EINVAL);
	EXPECT(end, try_service(end, SERVICE(.size = 8)), -EINVAL);
}

/* Whether @dest is printed as @expected into @size bytes, with nothing written beyond them. */
static bool prints_as(const struct ferry_dest *dest, size_t size, const char *expected)
{
	char text[64];

	memset(text, '*', sizeof(text));
	return with_irqs_off(ferry_dest_print(dest, text, size)) == text && text[size] == '*' &&
	       (!size || !strcmp(text, expected));
}

static noinline_for_stack void misuse_dests(struct check_end *end)
{
	static const char *const texts[] = {
		"192.0.2.1", "fe80::2:0:0:101", "::ffff:192.0.2.1", "Node-1%s", "fe80::1%eth0",
	};
	struct ferry_dest dest;

	for (int i = 0; i < ARRAY_SIZE(texts); i++) {
		EXPECT(end, ferry_dest_parse(texts[i], &dest), 0);
		EXPECT(end, prints_as(&dest, strlen(texts[i]) + 1, texts[i]), true);
		EXPECT(end, ferry_channel_peer_has(end->channel, &dest), false);
	}
	dest = (struct ferry_dest){ FERRY_DEST_IPV4, .ipv4 = htonl(0xc0000201) };
	EXPECT(end, prints_as(&dest, 6, "192.0"), true);
	EXPECT(end, prints_as(&dest, 1, ""), true);
	EXPECT(end, prints_as(&dest, 0, NULL), true);
	EXPECT(end, prints_as(NULL, 32, "(invalid)"), true);
	dest = (struct ferry_dest){ FERRY_DEST_NAME, .name = "two\nlines" };
	EXPECT(end, prints_as(&dest, 32, "(invalid)"), true);
	dest = (struct ferry_dest){};
	EXPECT(end, prints_as(&dest, 32, "(invalid)"), true);
	dest.type = FERRY_DEST_GID;
	EXPECT(end, ferry_channel_peer_has(end->channel, &dest), false);
	EXPECT(end, ferry_channel_peer_has(end->channel, NULL), false);
}

static noinline_for_stack void misuse_flags(struct check_end *end)
{
	const u64 opposed = FERRY_CHANNEL_ELASTIC | FERRY_CHANNEL_RESERVE, pinned = FERRY_CHANNEL_CPU;
	const size_t first_size = offsetof(struct ferry_connect_attr, cpu);

	EXPECT(end, try_listen(end, LISTEN(.flags = opposed)), -EINVAL);
	EXPECT(end, try_listen(end, LISTEN(.flags = pinned)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.flags = opposed)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.flags = pinned, .cpu = nr_cpu_ids - 1)), 0);
	EXPECT(end, try_connect(end, CONNECT(.flags = pinned, .cpu = nr_cpu_ids)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.flags = pinned, .cpu = U32_MAX)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.reserved2 = 1)), -EINVAL);
	EXPECT(end, try_connect(end, CONNECT(.size = first_size, .reserved2 = 1)), 0);
	EXPECT(end, try_connect(end, CONNECT(.size = first_size - 1)), -EINVAL);
}

static noinline_for_stack void misuse_watch(struct check_end *end)
{
	struct {
		struct ferry_peer_watch_attr attr;
		u64 later;
	} newer = { *WATCH(.size = sizeof(newer)) };

	EXPECT(end, try_watch(end, WATCH()), 0);
	EXPECT(end, try_watch(end, WATCH(.dest = NULL)), 0);
	EXPECT(end, try_watch(end, WATCH(.dest = &(struct ferry_dest){})), -EINVAL);
	EXPECT(end, try_watch(end, WATCH(.event = NULL)), -EINVAL);
	EXPECT(end, try_watch(end, WATCH(.port = U16_MAX + 1)), -EINVAL);
	EXPECT(end, try_watch(end, WATCH(.reserved = 1)), -EINVAL);
	EXPECT(end, try_watch(end, WATCH(.size = 8)), -EINVAL);
	EXPECT(end, try_watch(end, &newer.attr), 0);
	newer.later = 1;
	EXPECT(end, try_watch(end, &newer.attr), -E2BIG);
}

static noinline_for_stack void misuse_sizes(struct check_end *end, struct check_buffer *memory)
{
	const struct ferry_sg huge = buffer_sg(memory, FERRY_BULK_MAX + 1);
	struct ferry_channel *channel = end->channel;
	const void *data = sg_virt(huge.sgl);

	EXPECT(end, ferry_send(channel, data, FERRY_INLINE_MAX + 1), -EMSGSIZE);
	EXPECT(end, ferry_send(channel, data, SIZE_MAX / 2 + 1), -EMSGSIZE);
	EXPECT(end, ferry_send_sg(channel, OP(.data = data, .len = FERRY_INLINE_MAX + 1)), -EMSGSIZE);
	EXPECT(end, ferry_send_sg(channel, OP(.bulk = huge)), -EMSGSIZE);
	EXPECT(end, ferry_request(channel, OP(.reply_bulk = huge)), -EMSGSIZE);
	EXPECT(end, ferry_reply(channel, 1, OP(.bulk = huge)), -EMSGSIZE);
	EXPECT(end, ferry_reply_copy(channel, 1, data, FERRY_INLINE_MAX + 1), -EMSGSIZE);
	EXPECT(end, ferry_read(channel, 1, 0, OP(.bulk = huge)), -EMSGSIZE);
	EXPECT(end, ferry_write(channel, 1, 0, OP(.bulk = huge)), -EMSGSIZE);
}

static noinline_for_stack void misuse_ops(struct check_end *end)
{
	struct ferry_channel *channel = end->channel;

	EXPECT(end, ferry_send_sg(channel, OP(.done = NULL)), -EINVAL);
	EXPECT(end, ferry_send_sg(channel, OP(.size = 8)), -EINVAL);
	EXPECT(end, ferry_send_sg(channel, OP(.reserved = 1)), -EINVAL);
	EXPECT(end, ferry_reply_copy(channel, 0, "", 0), -EINVAL);
	EXPECT(end, ferry_reply_copy(channel, 1, NULL, 1), -EINVAL);
	EXPECT(end, ferry_cancel(channel, OP()), -ENOENT);
}

static noinline_for_stack void misuse_memory(struct check_end *end, struct check_buffer *memory)
{
	const struct ferry_sg cut = { memory->table.sgl, 1, memory->table.sgl->length + 1 };
	struct ferry_channel *channel = end->channel;

	EXPECT(end, ferry_send_sg(channel, OP(.len = 1)), -EINVAL);
	EXPECT(end, ferry_send_sg(channel, OP(.bulk.len = 1)), -EINVAL);
	EXPECT(end, ferry_send_sg(channel, OP(.bulk = cut)), -EINVAL);
	EXPECT(end, ferry_request(channel, OP(.reply_size = 1)), -EINVAL);
	EXPECT(end, ferry_read(channel, 1, 0, OP()), -EINVAL);
}

/* Every call that takes a vector must refuse @vec. */
static noinline_for_stack void expect_bad_vec(struct check_end *end, int line, struct ferry_vec vec)
{
	struct ferry_channel *channel = end->channel;
	u64 key;

	expect_errno(end, line, ferry_send_sg(channel, OP(.bulk_vec = vec)), -EINVAL);
	expect_errno(end, line, ferry_request(channel, OP(.reply_vec = vec)), -EINVAL);
	expect_errno(end, line, ferry_read(channel, 1, 0, OP(.bulk_vec = vec)), -EINVAL);
	expect_errno(end, line, ferry_region_export_vec(channel, &vec, FERRY_REGION_READ, &key), -EINVAL);
}

#define EXPECT_BAD_VEC(end, ...)	expect_bad_vec(end, __LINE__, __VA_ARGS__)

static noinline_for_stack void misuse_vecs(struct check_end *end, struct check_buffer *memory)
{
	const size_t first_size = offsetof(struct ferry_op, bulk_vec);
	struct scatterlist *sgl = memory->table.sgl;
	const u32 len = sgl->length;
	const struct kvec kvecs[] = { { sg_virt(sgl), len }, { NULL, len } };
	struct bio_vec bvec;

	bvec_set_page(&bvec, sg_page(sgl), len, sgl->offset);
	EXPECT_BAD_VEC(end, (struct ferry_vec){ kvecs, FERRY_VEC_KVEC + 1, 1, 0, len });
	EXPECT_BAD_VEC(end, ferry_vec_sg(sgl, 1, len, 1));
	EXPECT_BAD_VEC(end, ferry_vec_bvec(&bvec, 1, 1, len));
	EXPECT_BAD_VEC(end, ferry_vec_bvec(&bvec, 0, 0, 1));
	EXPECT_BAD_VEC(end, ferry_vec_bvec(NULL, 1, 0, 1));
	EXPECT_BAD_VEC(end, ferry_vec_kvec(kvecs, 1, U32_MAX, 2));
	EXPECT_BAD_VEC(end, ferry_vec_kvec(kvecs, 2, 0, len + 1));
	EXPECT(end, ferry_send_sg(end->channel, OP(.size = first_size - 1)), -EINVAL);
}

/* A vmalloc area is followed by a guard page, which maps no memory. */
static noinline_for_stack void misuse_vmalloc(struct check_end *end)
{
	void *area = __vmalloc(PAGE_SIZE, CHECK_GFP);
	const struct kvec guard = { area + PAGE_SIZE, 1 };

	EXPECT_BAD_VEC(end, ferry_vec_kvec(&guard, 1, 0, guard.iov_len));
	vfree(area);
}

static noinline_for_stack void misuse_regions(struct check_end *end, struct check_buffer *memory)
{
	const struct ferry_sg page = buffer_sg(memory, PAGE_SIZE), empty = {};
	struct ferry_peer_info peer = { .size = 1 };
	struct ferry_channel *channel = end->channel;
	u64 key;

	EXPECT(end, ferry_region_export(channel, &empty, FERRY_REGION_READ, &key), -EINVAL);
	EXPECT(end, ferry_region_export(channel, &page, 0, &key), -EINVAL);
	EXPECT(end, ferry_region_export(channel, &page, FERRY_REGION_READ | 4, &key), -EINVAL);
	EXPECT(end, ferry_region_revoke(channel, 0), -ENOKEY);
	EXPECT(end, ferry_region_revoke(channel, U64_MAX), -ENOKEY);
	EXPECT(end, ferry_signal(channel, 0), -EINVAL);
	EXPECT(end, ferry_channel_peer(channel, &peer), -EINVAL);

	/* Nothing is written beyond the size that the caller gives. */
	peer.size = offsetof(struct ferry_peer_info, flags);
	peer.flags = U64_MAX;
	EXPECT(end, ferry_channel_peer(channel, &peer), 0);
	EXPECT(end, peer.node_id && peer.flags == U64_MAX, true);
}

__diag_pop();

int command_misuse(struct check_end *end, struct check_args *args)
{
	struct check_buffer *memory;

	if (args_bad(args) || !counter(end, C_CONNECTED))
		return CHECK_BAD_COMMAND;
	memory = buffer_alloc(FERRY_BULK_MAX + 1, (struct check_form){ LAYOUT_LARGE }, CHECK_GFP);
	if (!memory)
		return -ENOMEM;
	misuse_nodes(end);
	misuse_clients(end);
	misuse_listen(end);
	misuse_callbacks(end);
	misuse_connect(end);
	misuse_connect_data(end);
	misuse_flags(end);
	misuse_watch(end);
	misuse_service_watch(end);
	misuse_dests(end);
	misuse_sizes(end, memory);
	misuse_ops(end);
	misuse_memory(end, memory);
	misuse_vecs(end, memory);
	misuse_vmalloc(end);
	misuse_regions(end, memory);
	buffer_free(end, memory);
	return counter(end, C_VIOLATIONS) ? CHECK_MISMATCH : 0;
}
