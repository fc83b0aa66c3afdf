// SPDX-License-Identifier: GPL-2.0

#include "trace_path.h"

void ferry_helper_trace_path_ask(const char *device, u32 port, const u8 *gid,
				 const char *what, int error)
{
	trace_ferry_path_ask(device, port, gid, what, error);
}

void ferry_helper_trace_path_answer(const char *device, u32 port, const u8 *gid,
				    const char *what, int error)
{
	trace_ferry_path_answer(device, port, gid, what, error);
}

void ferry_helper_trace_path_event(const char *device, u32 port, const u8 *gid,
				   const char *what, int error)
{
	trace_ferry_path_event(device, port, gid, what, error);
}
