// SPDX-License-Identifier: GPL-2.0
/* Loads the module, gives each case its two lanes, and checks the bystander after each case. */
#include <linux/idr.h>

#include "rogue.h"
#include "../../cases-debugfs.h"

#define ROGUE_NODE	0x726f677565

static char *target;
module_param(target, charp, 0444);
MODULE_PARM_DESC(target, "The local GID or IPv4 address at which the target listens");

static char *rogue;
module_param(rogue, charp, 0444);
MODULE_PARM_DESC(rogue, "The local GID or IPv4 address of the rogue and the bystander");

struct ferry_dest target_address, rogue_address;
DECLARE_WAIT_QUEUE_HEAD(progress);

static const struct test_case *groups[] = {
	handshake_cases, claim_cases, frame_cases, chunk_cases, session_cases, random_cases,
	memory_cases, feature_cases, lifecycle_cases, NULL
};

static DEFINE_IDA(slots);
static struct dentry *root;

/* Makes a node and its one client, or neither. */
struct ferry_client *node_start(const char *name, const struct ferry_dest *address, u16 port,
				struct ferry_node **node)
{
	struct ferry_node_attr node_attr = {
		.size = sizeof(node_attr), .name = name, .addrs = address, .num_addrs = 1,
		.port = port,
	};
	struct ferry_client_attr attr = { .size = sizeof(attr), .name = name };
	struct ferry_client *client;

	*node = ferry_node_create(&node_attr);
	if (IS_ERR(*node))
		return ERR_CAST(*node);

	attr.node = *node;
	client = ferry_client_register(&attr);
	if (IS_ERR(client))
		ferry_node_destroy(*node);
	return client;
}

/*
 * Cases that run at once have different slots, and so different node IDs. A later case in the same
 * slot is a new incarnation of the same nodes, which ends the earlier case's sessions.
 */
static int run_case(const struct test_case *test)
{
	struct lanes *lanes __free(kfree) = kmalloc_obj(*lanes);
	int slot = lanes ? ida_alloc(&slots, GFP_KERNEL) : -ENOMEM;
	bool passed;

	if (slot < 0)
		return slot;

	lane_init(&lanes->lane, ROGUE_NODE + 2 * slot);
	lane_init(&lanes->other, ROGUE_NODE + 2 * slot + 1);
	bystander_run(true);
	passed = test->run(lanes) && bystander_is_served();
	bystander_run(false);
	lane_destroy(&lanes->lane);
	lane_destroy(&lanes->other);
	ida_free(&slots, slot);
	return passed ? 0 : -EPROTO;
}

static bool parse_address(const char *text, struct ferry_dest *address)
{
	return text && !ferry_dest_parse(text, address) && address->type != FERRY_DEST_NAME;
}

/* The rogue dials only the target, and the target can start only at a local address. */
static int __init rogue_init(void)
{
	int err;

	if (!parse_address(target, &target_address) || !parse_address(rogue, &rogue_address))
		return -EINVAL;

	err = target_start();
	if (err)
		return err;
	err = bystander_start();
	if (err) {
		target_stop();
		return err;
	}
	root = cases_publish(groups);
	return 0;
}
module_init(rogue_init);

static void __exit rogue_exit(void)
{
	debugfs_remove(root);
	bystander_stop();
	target_stop();
}
module_exit(rogue_exit);

MODULE_DESCRIPTION("A peer that breaks Ferry's message protocol");
MODULE_LICENSE("GPL");
