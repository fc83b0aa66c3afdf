/* SPDX-License-Identifier: GPL-2.0 */
/* Tracepoints of the path service. For a name, @gid is the first half of the name's digest. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM ferry

#if !defined(FERRY_TRACE_PATH_H) || defined(TRACE_HEADER_MULTI_READ)
#define FERRY_TRACE_PATH_H

#include <linux/tracepoint.h>

DECLARE_EVENT_CLASS(ferry_path_class,
	TP_PROTO(const char *device, u32 port, const u8 *gid, const char *what, int error),
	TP_ARGS(device, port, gid, what, error),
	TP_STRUCT__entry(
		__string(device, device)
		__field(u32, port)
		__array(u8, gid, 16)
		__string(what, what)
		__field(int, error)
	),
	TP_fast_assign(
		__assign_str(device);
		__entry->port = port;
		memcpy(__entry->gid, gid, sizeof(__entry->gid));
		__assign_str(what);
		__entry->error = error;
	),
	TP_printk("%s/%u %pI6c %s error=%d", __get_str(device), __entry->port,
		  __entry->gid, __get_str(what), __entry->error)
);

/* A fetch has asked @what: the resolver, the SA or the routing table. */
DEFINE_EVENT(ferry_path_class, ferry_path_ask,
	TP_PROTO(const char *device, u32 port, const u8 *gid, const char *what, int error),
	TP_ARGS(device, port, gid, what, error)
);

/* A fetch has got its answer from @what. */
DEFINE_EVENT(ferry_path_class, ferry_path_answer,
	TP_PROTO(const char *device, u32 port, const u8 *gid, const char *what, int error),
	TP_ARGS(device, port, gid, what, error)
);

/* One of the events that "ferry monitor" shows. */
DEFINE_EVENT(ferry_path_class, ferry_path_event,
	TP_PROTO(const char *device, u32 port, const u8 *gid, const char *what, int error),
	TP_ARGS(device, port, gid, what, error)
);

#endif /* FERRY_TRACE_PATH_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace_path
#include <trace/define_trace.h>
