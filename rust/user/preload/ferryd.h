/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What libferry-preload.so sends to ferryd's socket, and gets back. The other end is
 * ferryd/src/server/preloaded.rs. Integers are in the machine's own order.
 */
#ifndef FERRYD_H
#define FERRYD_H

#include <infiniband/sa.h>
#include <stddef.h>
#include <stdint.h>

#define FERRYD_SA	1
#define FERRYD_NAME	2

/* ferryd ends every request sooner. This is for a ferryd that has been stopped. */
#define FERRYD_PATIENCE_SECONDS	75

#define FERRYD_MAD_BYTES	256

/* Opens a port. The reply is an int32_t, 0 or an errno. */
struct ferryd_sa_open {
	uint8_t kind;
	uint8_t port;
	char device[64];
};

struct ferryd_sa_request {
	uint8_t agent;
	uint8_t mad[FERRYD_MAD_BYTES];
};

/* The SA's reply follows or, after an error, the request's own MAD. */
struct ferryd_sa_reply {
	uint32_t agent;
	int32_t error;
	uint32_t length;
};

struct ferryd_name_request {
	uint8_t kind;
	uint8_t needs_af_ib;
	uint8_t padding[6];
	struct ibv_path_record hints;	/* a field that is 0 is no hint */
	char name[256];
};

enum ferryd_verdict {
	FERRYD_USE_PATH,
	FERRYD_USE_ADDRESS,		/* the DGID holds an IP address */
	FERRYD_PASS_ON,
};

struct ferryd_name_reply {
	uint32_t verdict;
	int32_t error;			/* why a name on the fabric has no path, or 0 */
	struct ibv_path_record path;
};

#pragma GCC visibility push(hidden)

/* These return -1 and set errno on failure. */
int ferryd_connect(void);
int ferryd_send(int fd, const void *data, size_t length);
int ferryd_receive(int fd, void *data, size_t length, int flags);

/* The function that @name would be without this library, or NULL. */
void *next_function(const char *library, const char *name);

#pragma GCC visibility pop

#endif /* FERRYD_H */
