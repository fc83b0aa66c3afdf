// SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR BSD-3-Clause)
/* Do not edit directly, auto-generated from: */
/*	Documentation/netlink/specs/ferry.yaml */
/* YNL-GEN kernel source */
/* To regenerate run: scripts/netlink-gen */

#include <net/netlink.h>
#include <net/genetlink.h>

#include "netlink_gen.h"

#include <uapi/rdma/ferry_netlink.h>

/* FERRY_CMD_PATH_RESOLVE - do */
static const struct nla_policy ferry_path_resolve_nl_policy[FERRY_A_PATH_CONFIRMED + 1] = {
	[FERRY_A_PATH_NAME] = { .type = NLA_NUL_STRING, .len = FERRY_NAME_MAX, },
	[FERRY_A_PATH_ADDRESS] = NLA_POLICY_MAX_LEN(16),
	[FERRY_A_PATH_DGID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PATH_DLID] = { .type = NLA_U32, },
	[FERRY_A_PATH_DEVICE] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_PATH_PORT] = { .type = NLA_U32, },
	[FERRY_A_PATH_SGID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PATH_PKEY] = { .type = NLA_U16, },
	[FERRY_A_PATH_SERVICE_ID] = { .type = NLA_U64, },
	[FERRY_A_PATH_QOS_CLASS] = { .type = NLA_U16, },
	[FERRY_A_PATH_TRAFFIC_CLASS] = { .type = NLA_U8, },
	[FERRY_A_PATH_REVERSIBLE] = { .type = NLA_FLAG, },
	[FERRY_A_PATH_CACHE_ONLY] = { .type = NLA_FLAG, },
	[FERRY_A_PATH_FRESH] = { .type = NLA_FLAG, },
	[FERRY_A_PATH_CONFIRMED] = { .type = NLA_FLAG, },
	[FERRY_A_PATH_TIMEOUT_MS] = { .type = NLA_U32, },
};

/* FERRY_CMD_PATH_GET - dump */
static const struct nla_policy ferry_path_get_nl_policy[FERRY_A_PATH_PORT + 1] = {
	[FERRY_A_PATH_DEVICE] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_PATH_PORT] = { .type = NLA_U32, },
};

/* FERRY_CMD_PATH_FLUSH - do */
static const struct nla_policy ferry_path_flush_nl_policy[FERRY_A_PATH_PORT + 1] = {
	[FERRY_A_PATH_DEVICE] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_PATH_PORT] = { .type = NLA_U32, },
	[FERRY_A_PATH_DGID] = NLA_POLICY_EXACT_LEN(16),
};

/* FERRY_CMD_PATH_WARM - do */
static const struct nla_policy ferry_path_warm_nl_policy[FERRY_A_PATH_TIMEOUT_MS + 1] = {
	[FERRY_A_PATH_DEVICE] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_PATH_PORT] = { .type = NLA_U32, },
	[FERRY_A_PATH_PKEY] = { .type = NLA_U16, },
	[FERRY_A_PATH_TIMEOUT_MS] = { .type = NLA_U32, },
};

/* FERRY_CMD_SETTING_SET - do */
static const struct nla_policy ferry_setting_set_nl_policy[FERRY_A_VALUE_VALUE + 1] = {
	[FERRY_A_VALUE_NAME] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_VALUE_VALUE] = { .type = NLA_UINT, },
};

/* FERRY_CMD_RESOLVER_ATTACH - do */
static const struct nla_policy ferry_resolver_attach_nl_policy[FERRY_A_PATH_TOPICS + 1] = {
	[FERRY_A_PATH_TOPICS] = NLA_POLICY_MASK(NLA_U32, 0xf),
};

/* FERRY_CMD_RESOLVER_ANSWER - do */
static const struct nla_policy ferry_resolver_answer_nl_policy[FERRY_A_PATH_OTHER_ADDRESS + 1] = {
	[FERRY_A_PATH_ID] = { .type = NLA_U64, },
	[FERRY_A_PATH_DGID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PATH_ADDRESS] = NLA_POLICY_MAX_LEN(16),
	[FERRY_A_PATH_RECORD] = NLA_POLICY_EXACT_LEN(64),
	[FERRY_A_PATH_DEVICE] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_PATH_PORT] = { .type = NLA_U32, },
	[FERRY_A_PATH_PKEY] = { .type = NLA_U16, },
	[FERRY_A_PATH_EXPIRES_MS] = { .type = NLA_U32, },
	[FERRY_A_PATH_ERROR] = { .type = NLA_U32, },
	[FERRY_A_PATH_OTHER_DGID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PATH_OTHER_ADDRESS] = NLA_POLICY_MAX_LEN(16),
	[FERRY_A_PATH_AGE_MS] = { .type = NLA_U64, },
};

/* FERRY_CMD_RESOLVER_PUSH - do */
static const struct nla_policy ferry_resolver_push_nl_policy[FERRY_A_PATH_AGE_MS + 1] = {
	[FERRY_A_PATH_DEVICE] = { .type = NLA_NUL_STRING, .len = FERRY_DEVICE_NAME_MAX, },
	[FERRY_A_PATH_PORT] = { .type = NLA_U32, },
	[FERRY_A_PATH_RECORDS] = { .type = NLA_BINARY, },
	[FERRY_A_PATH_AGE_MS] = { .type = NLA_U64, },
	[FERRY_A_PATH_EXPIRES_MS] = { .type = NLA_U32, },
};

/* FERRY_CMD_RESOLVER_WITHDRAW - do */
static const struct nla_policy ferry_resolver_withdraw_nl_policy[FERRY_A_PATH_CHANGED_DGID + 1] = {
	[FERRY_A_PATH_NAME] = { .type = NLA_NUL_STRING, .len = FERRY_NAME_MAX, },
	[FERRY_A_PATH_ADDRESS] = NLA_POLICY_MAX_LEN(16),
	[FERRY_A_PATH_DGID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PATH_CHANGED_DGID] = NLA_POLICY_EXACT_LEN(16),
};

/* FERRY_CMD_PEER_PING - do */
static const struct nla_policy ferry_peer_ping_nl_policy[FERRY_A_PEER_PROBE + 1] = {
	[FERRY_A_PEER_NAME] = { .type = NLA_NUL_STRING, .len = FERRY_NAME_MAX, },
	[FERRY_A_PEER_ADDRESS] = NLA_POLICY_MAX_LEN(16),
	[FERRY_A_PEER_GID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PEER_PORT_NUMBER] = { .type = NLA_U16, },
	[FERRY_A_PEER_PKEY] = { .type = NLA_U16, },
	[FERRY_A_PEER_TRAFFIC_CLASS] = { .type = NLA_U8, },
	[FERRY_A_PEER_SIZE] = { .type = NLA_U32, },
	[FERRY_A_PEER_TIMEOUT_MS] = { .type = NLA_U32, },
	[FERRY_A_PEER_SOURCE] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PEER_PROBE] = { .type = NLA_FLAG, },
};

/* FERRY_CMD_LANE_SET - do */
static const struct nla_policy ferry_lane_set_nl_policy[FERRY_A_LANE_FORCE + 1] = {
	[FERRY_A_LANE_ID] = { .type = NLA_UINT, },
	[FERRY_A_LANE_DISABLED] = { .type = NLA_FLAG, },
	[FERRY_A_LANE_FORCE] = { .type = NLA_FLAG, },
};

/* FERRY_CMD_ADMISSION_SET - do */
static const struct nla_policy ferry_admission_set_nl_policy[FERRY_A_ADMISSION_PKEY + 1] = {
	[FERRY_A_ADMISSION_PREFIX] = NLA_POLICY_EXACT_LEN(17),
	[FERRY_A_ADMISSION_PKEY] = { .type = NLA_U16, },
};

/* FERRY_CMD_KEY_SET - do */
static const struct nla_policy ferry_key_set_nl_policy[FERRY_A_ADMISSION_KEY + 1] = {
	[FERRY_A_ADMISSION_KEY] = NLA_POLICY_EXACT_LEN(FERRY_KEY_SIZE),
};

/* FERRY_CMD_PEER_BENCH - do */
static const struct nla_policy ferry_peer_bench_nl_policy[FERRY_A_PEER_SOURCE + 1] = {
	[FERRY_A_PEER_NAME] = { .type = NLA_NUL_STRING, .len = FERRY_NAME_MAX, },
	[FERRY_A_PEER_ADDRESS] = NLA_POLICY_MAX_LEN(16),
	[FERRY_A_PEER_GID] = NLA_POLICY_EXACT_LEN(16),
	[FERRY_A_PEER_PORT_NUMBER] = { .type = NLA_U16, },
	[FERRY_A_PEER_PKEY] = { .type = NLA_U16, },
	[FERRY_A_PEER_TRAFFIC_CLASS] = { .type = NLA_U8, },
	[FERRY_A_PEER_TIMEOUT_MS] = { .type = NLA_U32, },
	[FERRY_A_PEER_TEST] = NLA_POLICY_MAX(NLA_U32, 2),
	[FERRY_A_PEER_DURATION_MS] = { .type = NLA_U32, },
	[FERRY_A_PEER_SOURCE] = NLA_POLICY_EXACT_LEN(16),
};

/* FERRY_CMD_PEER_END - do */
static const struct nla_policy ferry_peer_end_nl_policy[FERRY_A_PEER_SESSION + 1] = {
	[FERRY_A_PEER_SESSION] = { .type = NLA_UINT, },
};

/* FERRY_CMD_PORT_RULES_SET - do */
static const struct nla_policy ferry_port_rules_set_nl_policy[FERRY_A_NODE_RULES + 1] = {
	[FERRY_A_NODE_RULES] = { .type = NLA_NUL_STRING, .len = FERRY_PORT_RULES_MAX, },
};

/* Ops table for ferry */
static const struct genl_split_ops ferry_nl_ops[] = {
	{
		.cmd	= FERRY_CMD_PORT_GET,
		.dumpit	= ferry_nl_port_get_dumpit,
		.flags	= GENL_CMD_CAP_DUMP,
	},
	{
		.cmd		= FERRY_CMD_PATH_RESOLVE,
		.doit		= ferry_nl_path_resolve_doit,
		.policy		= ferry_path_resolve_nl_policy,
		.maxattr	= FERRY_A_PATH_CONFIRMED,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_PATH_GET,
		.dumpit		= ferry_nl_path_get_dumpit,
		.policy		= ferry_path_get_nl_policy,
		.maxattr	= FERRY_A_PATH_PORT,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd		= FERRY_CMD_PATH_FLUSH,
		.doit		= ferry_nl_path_flush_doit,
		.policy		= ferry_path_flush_nl_policy,
		.maxattr	= FERRY_A_PATH_PORT,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_PATH_WARM,
		.doit		= ferry_nl_path_warm_doit,
		.policy		= ferry_path_warm_nl_policy,
		.maxattr	= FERRY_A_PATH_TIMEOUT_MS,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_STATS_GET,
		.dumpit	= ferry_nl_stats_get_dumpit,
		.flags	= GENL_CMD_CAP_DUMP,
	},
	{
		.cmd	= FERRY_CMD_SETTING_GET,
		.dumpit	= ferry_nl_setting_get_dumpit,
		.flags	= GENL_CMD_CAP_DUMP,
	},
	{
		.cmd		= FERRY_CMD_SETTING_SET,
		.doit		= ferry_nl_setting_set_doit,
		.policy		= ferry_setting_set_nl_policy,
		.maxattr	= FERRY_A_VALUE_VALUE,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_RESOLVER_ATTACH,
		.doit		= ferry_nl_resolver_attach_doit,
		.policy		= ferry_resolver_attach_nl_policy,
		.maxattr	= FERRY_A_PATH_TOPICS,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_RESOLVER_ANSWER,
		.doit		= ferry_nl_resolver_answer_doit,
		.policy		= ferry_resolver_answer_nl_policy,
		.maxattr	= FERRY_A_PATH_OTHER_ADDRESS,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_RESOLVER_PUSH,
		.doit		= ferry_nl_resolver_push_doit,
		.policy		= ferry_resolver_push_nl_policy,
		.maxattr	= FERRY_A_PATH_AGE_MS,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_RESOLVER_WITHDRAW,
		.doit		= ferry_nl_resolver_withdraw_doit,
		.policy		= ferry_resolver_withdraw_nl_policy,
		.maxattr	= FERRY_A_PATH_CHANGED_DGID,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_RESOLVER_GET,
		.doit	= ferry_nl_resolver_get_doit,
		.flags	= GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_PEER_GET,
		.dumpit	= ferry_nl_peer_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd	= FERRY_CMD_CHANNEL_GET,
		.dumpit	= ferry_nl_channel_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd		= FERRY_CMD_PEER_PING,
		.doit		= ferry_nl_peer_ping_doit,
		.policy		= ferry_peer_ping_nl_policy,
		.maxattr	= FERRY_A_PEER_PROBE,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_LANE_GET,
		.dumpit	= ferry_nl_lane_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd		= FERRY_CMD_LANE_SET,
		.doit		= ferry_nl_lane_set_doit,
		.policy		= ferry_lane_set_nl_policy,
		.maxattr	= FERRY_A_LANE_FORCE,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_ADMISSION_GET,
		.doit	= ferry_nl_admission_get_doit,
		.flags	= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_ADMISSION_SET,
		.doit		= ferry_nl_admission_set_doit,
		.policy		= ferry_admission_set_nl_policy,
		.maxattr	= FERRY_A_ADMISSION_PKEY,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_KEY_SET,
		.doit		= ferry_nl_key_set_doit,
		.policy		= ferry_key_set_nl_policy,
		.maxattr	= FERRY_A_ADMISSION_KEY,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_PEER_BENCH,
		.doit		= ferry_nl_peer_bench_doit,
		.policy		= ferry_peer_bench_nl_policy,
		.maxattr	= FERRY_A_PEER_SOURCE,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_NODE_GET,
		.dumpit	= ferry_nl_node_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd	= FERRY_CMD_ADDRESS_GET,
		.dumpit	= ferry_nl_address_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd	= FERRY_CMD_CLIENT_GET,
		.dumpit	= ferry_nl_client_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd	= FERRY_CMD_SERVICE_GET,
		.dumpit	= ferry_nl_service_get_dumpit,
		.flags	= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DUMP,
	},
	{
		.cmd		= FERRY_CMD_PEER_END,
		.doit		= ferry_nl_peer_end_doit,
		.policy		= ferry_peer_end_nl_policy,
		.maxattr	= FERRY_A_PEER_SESSION,
		.flags		= GENL_UNS_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_PORT_RULES_GET,
		.doit	= ferry_nl_port_rules_get_doit,
		.flags	= GENL_CMD_CAP_DO,
	},
	{
		.cmd		= FERRY_CMD_PORT_RULES_SET,
		.doit		= ferry_nl_port_rules_set_doit,
		.policy		= ferry_port_rules_set_nl_policy,
		.maxattr	= FERRY_A_NODE_RULES,
		.flags		= GENL_ADMIN_PERM | GENL_CMD_CAP_DO,
	},
	{
		.cmd	= FERRY_CMD_HISTOGRAM_GET,
		.dumpit	= ferry_nl_histogram_get_dumpit,
		.flags	= GENL_CMD_CAP_DUMP,
	},
};

static const struct genl_multicast_group ferry_nl_mcgrps[] = {
	[FERRY_NLGRP_MONITOR] = { "monitor", },
};

struct genl_family ferry_nl_family __ro_after_init = {
	.name		= FERRY_FAMILY_NAME,
	.version	= FERRY_FAMILY_VERSION,
	.netnsok	= true,
	.parallel_ops	= true,
	.module		= THIS_MODULE,
	.split_ops	= ferry_nl_ops,
	.n_split_ops	= ARRAY_SIZE(ferry_nl_ops),
	.mcgrps		= ferry_nl_mcgrps,
	.n_mcgrps	= ARRAY_SIZE(ferry_nl_mcgrps),
};
