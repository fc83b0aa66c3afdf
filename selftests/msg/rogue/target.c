// SPDX-License-Identifier: GPL-2.0
/*
 * The target: an ordinary service that echoes each message. A channel has a struct target as its
 * context only if a case has called target_expect() for it.
 */
#include "rogue.h"

struct ferry_peer_info target_first_peer;

static struct ferry_node *node;
static struct ferry_client *client;
static LIST_HEAD(targets);
/* Guards the list, and decides whether the callback or target_release() closes a channel. */
static DEFINE_MUTEX(targets_lock);

static int target_accept(struct ferry_channel *channel, void **context,
			 const struct ferry_peer_info *peer)
{
	struct target *target;

	guard(mutex)(&targets_lock);
	if (!target_first_peer.size)
		target_first_peer = *peer;
	list_for_each_entry(target, &targets, entry) {
		if (target->in_use && !target->channel && target->node == peer->node_id &&
		    target->incarnation == peer->incarnation) {
			target->channel = channel;
			*context = target;
			break;
		}
	}
	return 0;
}

static void set_and_wake(bool *flag, bool value)
{
	/* A case that sees the flag also sees the writes before it. */
	smp_store_release(flag, value);
	wake_up(&progress);
}

static void target_connected(struct ferry_channel *channel, void *context)
{
	struct target *target = context;

	if (target)
		set_and_wake(&target->connected, true);
}

static int target_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	struct target *target = context;

	if (msg->len == sizeof(u64) && le64_to_cpup(msg->data) == STALL_WORD)
		return -EAGAIN;
	if (target)
		WRITE_ONCE(target->received, target->received + 1);

	/* A peer that lets its window fill gets no echo. */
	ferry_send(channel, msg->data, msg->len);
	return 0;
}

static struct ferry_sg target_region(struct target *target)
{
	return (struct ferry_sg){ &target->region, 1, REGION_SIZE };
}

static int target_get_buffer(struct ferry_channel *channel, void *context, struct ferry_msg *msg)
{
	struct target *target = context;

	if (!target || msg->bulk.len > REGION_SIZE)
		return -EMSGSIZE;

	msg->bulk.sgl = &target->region;
	msg->bulk.nents = 1;
	set_and_wake(&target->buffer_out, true);
	return 0;
}

static void target_put_buffer(struct ferry_channel *channel, void *context,
			      const struct ferry_msg *msg)
{
	struct target *target = context;

	set_and_wake(&target->buffer_out, false);
}

static void target_disconnected(struct ferry_channel *channel, void *context, int error)
{
	struct target *target = context;

	if (target) {
		guard(mutex)(&targets_lock);
		WRITE_ONCE(target->error, error);
		wake_up(&progress);
		if (target->in_use)
			return;
	}
	ferry_close(channel);
}

static const struct ferry_channel_ops target_ops = {
	.size = sizeof(target_ops),
	.connected = target_connected,
	.recv = target_recv,
	.get_buffer = target_get_buffer,
	.put_buffer = target_put_buffer,
	.disconnected = target_disconnected,
};

/* Refills the memory as soon as revoking returns, so that any later write shows. */
static void target_revoke(struct work_struct *work)
{
	struct target *target = container_of(work, struct target, revoke);

	ferry_region_revoke(target->channel, target->key);
	memset(target->memory, TARGET_BYTE, MEMORY_SIZE);
	set_and_wake(&target->revoked, true);
}

/* Prepares for the first channel from the node and incarnation in @hello. */
struct target *target_expect(const struct wire_hello *hello)
{
	struct target *target = kzalloc_obj(*target);
	u8 *memory = kmalloc(MEMORY_SIZE, GFP_KERNEL);

	if (!target || !memory) {
		kfree(target);
		kfree(memory);
		return NULL;
	}

	target->node = le64_to_cpu(hello->node);
	target->incarnation = le64_to_cpu(hello->incarnation);
	target->in_use = true;
	target->memory = memset(memory, TARGET_BYTE, MEMORY_SIZE);
	sg_init_one(&target->region, memory + REGION_OFFSET, REGION_SIZE);
	INIT_WORK(&target->revoke, target_revoke);

	guard(mutex)(&targets_lock);
	list_add(&target->entry, &targets);
	return target;
}

/* Ends a case's use of @target. If the channel is still up, target_disconnected() closes it. */
void target_release(struct target *target)
{
	bool ended;

	flush_work(&target->revoke);
	scoped_guard(mutex, &targets_lock) {
		target->in_use = false;
		ended = target->error;
	}
	if (ended)
		ferry_close(target->channel);
}

bool target_export(struct target *target, u32 access)
{
	struct ferry_sg region = target_region(target);

	return EQUAL(ferry_region_export(target->channel, &region, access, &target->key), 0);
}

static void target_op_done(struct ferry_channel *channel, struct ferry_op *op)
{
	set_and_wake(&container_of(op, struct target, op)->op_done, true);
}

/* Sends the region as a message's bulk data. */
bool target_send_region(struct target *target)
{
	target->op = (struct ferry_op) {
		.size = sizeof(target->op), .done = target_op_done, .bulk = target_region(target),
	};
	return EQUAL(ferry_send_sg(target->channel, &target->op), 0);
}

bool target_is_untouched(const struct target *target)
{
	return TRUE(!memchr_inv(target->memory, TARGET_BYTE, MEMORY_SIZE));
}

int target_start(void)
{
	struct ferry_listen_attr attr = {
		.size = sizeof(attr),
		.service = TARGET_SERVICE,
		.ops = &target_ops,
		.accept = target_accept,
	};
	int err;

	client = node_start("target", &target_address, TARGET_PORT, &node);
	if (IS_ERR(client))
		return PTR_ERR(client);

	err = PTR_ERR_OR_ZERO(ferry_listen(client, &attr));
	if (err)
		target_stop();
	return err;
}

void target_stop(void)
{
	struct target *target, *next;

	ferry_client_unregister(client);
	ferry_node_destroy(node);
	list_for_each_entry_safe(target, next, &targets, entry) {
		kfree(target->memory);
		kfree(target);
	}
}
