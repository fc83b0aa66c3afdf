// SPDX-License-Identifier: GPL-2.0

#include "trace_msg.h"

void ferry_helper_trace_lane(u64 session, u64 peer, const char *event, int error)
{
	trace_ferry_lane(session, peer, event, error);
}

void ferry_helper_trace_frame(u64 session, bool sent, u32 len)
{
	trace_ferry_frame(session, sent, len);
}

void ferry_helper_trace_channel(u64 channel, const char *event, int error)
{
	trace_ferry_channel(channel, event, error);
}

void ferry_helper_trace_message(u64 channel, bool sent, u32 len, u32 bulk_len)
{
	trace_ferry_message(channel, sent, len, bulk_len);
}

void ferry_helper_trace_op_done(u64 channel, int status, u32 outcome)
{
	trace_ferry_op_done(channel, status, outcome);
}
