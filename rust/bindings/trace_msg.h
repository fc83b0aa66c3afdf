/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Tracepoints of the message service. Sessions and channels go by the numbers
 * that "ferry peer list" and "ferry channel list" show.
 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM ferry

#if !defined(FERRY_TRACE_MSG_H) || defined(TRACE_HEADER_MULTI_READ)
#define FERRY_TRACE_MSG_H

#include <linux/tracepoint.h>

TRACE_EVENT(ferry_lane,
	TP_PROTO(u64 session, u64 peer, const char *event, int error),
	TP_ARGS(session, peer, event, error),
	TP_STRUCT__entry(
		__field(u64, session)
		__field(u64, peer)
		__string(event, event)
		__field(int, error)
	),
	TP_fast_assign(
		__entry->session = session;
		__entry->peer = peer;
		__assign_str(event);
		__entry->error = error;
	),
	TP_printk("session=%llu peer=%016llx %s error=%d", __entry->session,
		  __entry->peer, __get_str(event), __entry->error)
);

TRACE_EVENT(ferry_frame,
	TP_PROTO(u64 session, bool sent, u32 len),
	TP_ARGS(session, sent, len),
	TP_STRUCT__entry(
		__field(u64, session)
		__field(u32, len)
		__field(bool, sent)
	),
	TP_fast_assign(
		__entry->session = session;
		__entry->len = len;
		__entry->sent = sent;
	),
	TP_printk("session=%llu %s len=%u", __entry->session,
		  __entry->sent ? "sent" : "received", __entry->len)
);

TRACE_EVENT(ferry_channel,
	TP_PROTO(u64 channel, const char *event, int error),
	TP_ARGS(channel, event, error),
	TP_STRUCT__entry(
		__field(u64, channel)
		__string(event, event)
		__field(int, error)
	),
	TP_fast_assign(
		__entry->channel = channel;
		__assign_str(event);
		__entry->error = error;
	),
	TP_printk("channel=%llu %s error=%d", __entry->channel,
		  __get_str(event), __entry->error)
);

TRACE_EVENT(ferry_message,
	TP_PROTO(u64 channel, bool sent, u32 len, u32 bulk_len),
	TP_ARGS(channel, sent, len, bulk_len),
	TP_STRUCT__entry(
		__field(u64, channel)
		__field(u32, len)
		__field(u32, bulk_len)
		__field(bool, sent)
	),
	TP_fast_assign(
		__entry->channel = channel;
		__entry->len = len;
		__entry->bulk_len = bulk_len;
		__entry->sent = sent;
	),
	TP_printk("channel=%llu %s len=%u bulk=%u", __entry->channel,
		  __entry->sent ? "sent" : "received", __entry->len,
		  __entry->bulk_len)
);

TRACE_EVENT(ferry_op_done,
	TP_PROTO(u64 channel, int status, u32 outcome),
	TP_ARGS(channel, status, outcome),
	TP_STRUCT__entry(
		__field(u64, channel)
		__field(int, status)
		__field(u32, outcome)
	),
	TP_fast_assign(
		__entry->channel = channel;
		__entry->status = status;
		__entry->outcome = outcome;
	),
	TP_printk("channel=%llu status=%d outcome=%s", __entry->channel,
		  __entry->status,
		  __print_symbolic(__entry->outcome, { 0, "delivered" },
				   { 1, "not-delivered" }, { 2, "unknown" }))
);

#endif /* FERRY_TRACE_MSG_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace_msg
#include <trace/define_trace.h>
