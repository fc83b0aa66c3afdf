// SPDX-License-Identifier: GPL-2.0
/* What the parts of libferry-preload.so that ask ferryd have in common. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "ferryd.h"

int ferryd_connect(void)
{
	const char *directory = secure_getenv("FERRYD_SOCKET_DIR") ?: "/run";
	const struct timeval patience = { .tv_sec = FERRYD_PATIENCE_SECONDS };
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	size_t room = sizeof(address.sun_path);
	int fd;

	if ((size_t)snprintf(address.sun_path, room, "%s/ferryd.sock", directory) >= room) {
		errno = ENAMETOOLONG;
		return -1;
	}
	fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -1;
	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) ||
	    TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, sizeof(address)))) {
		close(fd);
		return -1;
	}
	return fd;
}

int ferryd_send(int fd, const void *data, size_t length)
{
	while (length) {
		ssize_t sent = TEMP_FAILURE_RETRY(send(fd, data, length, MSG_NOSIGNAL));

		if (sent < 0)
			return -1;
		data += sent;
		length -= sent;
	}
	return 0;
}

/* With MSG_PEEK, the data has to be from one write of ferryd's. */
int ferryd_receive(int fd, void *data, size_t length, int flags)
{
	while (length) {
		ssize_t received = TEMP_FAILURE_RETRY(recv(fd, data, length, flags));

		if (!received)
			errno = ECONNRESET;
		if (received <= 0)
			return -1;
		data += received;
		length -= received;
	}
	return 0;
}

/*
 * RTLD_NEXT does not search a library that only a plugin has loaded, as libfabric's and Open MPI's
 * do. The plugin's calls still come here.
 */
void *next_function(const char *library, const char *name)
{
	void *function = dlsym(RTLD_NEXT, name), *handle;

	if (function)
		return function;
	handle = dlopen(library, RTLD_LAZY | RTLD_NODELETE);
	if (!handle)
		return NULL;
	function = dlsym(handle, name);
	dlclose(handle);
	return function;
}
