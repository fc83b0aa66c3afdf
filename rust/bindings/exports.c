// SPDX-License-Identifier: GPL-2.0
/*
 * The functions of <rdma/ferry.h>. rust/capi/ defines them.
 */
#include <linux/export.h>
#include <rdma/ferry.h>

EXPORT_SYMBOL_GPL(ferry_dest_parse);
EXPORT_SYMBOL_GPL(ferry_dest_print);
EXPORT_SYMBOL_GPL(ferry_path_lookup);
EXPORT_SYMBOL_GPL(ferry_path_resolve);
EXPORT_SYMBOL_GPL(ferry_path_cancel);
EXPORT_SYMBOL_GPL(ferry_path_resolve_sync);
EXPORT_SYMBOL_GPL(ferry_path_rec_get);
EXPORT_SYMBOL_GPL(ferry_path_rec_cancel);
EXPORT_SYMBOL_GPL(ferry_path_failed);
EXPORT_SYMBOL_GPL(ferry_path_watch);
EXPORT_SYMBOL_GPL(ferry_path_unwatch);
EXPORT_SYMBOL_GPL(ferry_path_warm);
EXPORT_SYMBOL_GPL(ferry_notice_subscribe);
EXPORT_SYMBOL_GPL(ferry_notice_unsubscribe);
EXPORT_SYMBOL_GPL(ferry_mcast_join);
EXPORT_SYMBOL_GPL(ferry_mcast_leave);

EXPORT_SYMBOL_GPL(ferry_node_create);
EXPORT_SYMBOL_GPL(ferry_node_destroy);
EXPORT_SYMBOL_GPL(ferry_client_register);
EXPORT_SYMBOL_GPL(ferry_client_unregister);
EXPORT_SYMBOL_GPL(ferry_listen);
EXPORT_SYMBOL_GPL(ferry_connect_data);
EXPORT_SYMBOL_GPL(ferry_refuse);
EXPORT_SYMBOL_GPL(ferry_unlisten);
EXPORT_SYMBOL_GPL(ferry_connect);
EXPORT_SYMBOL_GPL(ferry_refusal);
EXPORT_SYMBOL_GPL(ferry_close);
EXPORT_SYMBOL_GPL(ferry_shutdown);
EXPORT_SYMBOL_GPL(ferry_close_graceful);
EXPORT_SYMBOL_GPL(ferry_abort);
EXPORT_SYMBOL_GPL(ferry_channel_peer_has);
EXPORT_SYMBOL_GPL(ferry_channel_charge);
EXPORT_SYMBOL_GPL(ferry_channel_peer);
EXPORT_SYMBOL_GPL(ferry_reconnect);
EXPORT_SYMBOL_GPL(ferry_send);
EXPORT_SYMBOL_GPL(ferry_resume);
EXPORT_SYMBOL_GPL(ferry_poll);
EXPORT_SYMBOL_GPL(ferry_send_sg);
EXPORT_SYMBOL_GPL(ferry_request);
EXPORT_SYMBOL_GPL(ferry_reply);
EXPORT_SYMBOL_GPL(ferry_reply_copy);
EXPORT_SYMBOL_GPL(ferry_cancel);
EXPORT_SYMBOL_GPL(ferry_region_export);
EXPORT_SYMBOL_GPL(ferry_region_export_vec);
EXPORT_SYMBOL_GPL(ferry_region_revoke);
EXPORT_SYMBOL_GPL(ferry_read);
EXPORT_SYMBOL_GPL(ferry_write);
EXPORT_SYMBOL_GPL(ferry_signal);
EXPORT_SYMBOL_GPL(ferry_peer_watch);
EXPORT_SYMBOL_GPL(ferry_peer_unwatch);
EXPORT_SYMBOL_GPL(ferry_service_watch);
EXPORT_SYMBOL_GPL(ferry_service_unwatch);
