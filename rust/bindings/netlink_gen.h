/* SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR BSD-3-Clause) */
/* Do not edit directly, auto-generated from: */
/*	Documentation/netlink/specs/ferry.yaml */
/* YNL-GEN kernel header */
/* To regenerate run: scripts/netlink-gen */

#ifndef _LINUX_FERRY_GEN_H
#define _LINUX_FERRY_GEN_H

#include <net/netlink.h>
#include <net/genetlink.h>

#include <uapi/rdma/ferry_netlink.h>

int ferry_nl_port_get_dumpit(struct sk_buff *skb, struct netlink_callback *cb);
int ferry_nl_path_resolve_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_path_get_dumpit(struct sk_buff *skb, struct netlink_callback *cb);
int ferry_nl_path_flush_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_path_warm_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_stats_get_dumpit(struct sk_buff *skb, struct netlink_callback *cb);
int ferry_nl_setting_get_dumpit(struct sk_buff *skb,
				struct netlink_callback *cb);
int ferry_nl_setting_set_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_resolver_attach_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_resolver_answer_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_resolver_push_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_resolver_withdraw_doit(struct sk_buff *skb,
				    struct genl_info *info);
int ferry_nl_resolver_get_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_peer_get_dumpit(struct sk_buff *skb, struct netlink_callback *cb);
int ferry_nl_channel_get_dumpit(struct sk_buff *skb,
				struct netlink_callback *cb);
int ferry_nl_peer_ping_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_lane_get_dumpit(struct sk_buff *skb, struct netlink_callback *cb);
int ferry_nl_lane_set_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_admission_get_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_admission_set_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_key_set_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_peer_bench_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_node_get_dumpit(struct sk_buff *skb, struct netlink_callback *cb);
int ferry_nl_address_get_dumpit(struct sk_buff *skb,
				struct netlink_callback *cb);
int ferry_nl_client_get_dumpit(struct sk_buff *skb,
			       struct netlink_callback *cb);
int ferry_nl_service_get_dumpit(struct sk_buff *skb,
				struct netlink_callback *cb);
int ferry_nl_peer_end_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_port_rules_get_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_port_rules_set_doit(struct sk_buff *skb, struct genl_info *info);
int ferry_nl_histogram_get_dumpit(struct sk_buff *skb,
				  struct netlink_callback *cb);

enum {
	FERRY_NLGRP_MONITOR,
};

extern struct genl_family ferry_nl_family;

#endif /* _LINUX_FERRY_GEN_H */
