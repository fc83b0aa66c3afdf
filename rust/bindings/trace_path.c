// SPDX-License-Identifier: GPL-2.0
/*
 * Instantiates the path service's tracepoints.
 */
#define CREATE_TRACE_POINTS
#include "trace_path.h"
