// SPDX-License-Identifier: GPL-2.0
/*
 * Instantiates the message service's tracepoints.
 */
#define CREATE_TRACE_POINTS
#include "trace_msg.h"
