/* SPDX-License-Identifier: GPL-2.0 */
/* Just enough of io_uring to submit single requests, so that the tests need no library. */
#ifndef URING_H
#define URING_H

#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "endpoints.h"

struct uring {
	int fd;
	struct io_uring_params layout;
	char *rings;
	struct io_uring_sqe *requests;
};

struct completion {
	int res;
	unsigned int flags;
};

static inline void *uring_map(struct uring *ring, size_t size, off_t offset)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring->fd, offset);

	expect(memory != MAP_FAILED);
	return memory;
}

static inline struct uring uring_open(void)
{
	struct uring ring = { .layout.flags = IORING_SETUP_NO_SQARRAY };

	ring.fd = must(syscall(SYS_io_uring_setup, 16, &ring.layout));
	ring.rings = uring_map(&ring, ring.layout.cq_off.cqes +
			       ring.layout.cq_entries * sizeof(struct io_uring_cqe),
			       IORING_OFF_SQ_RING);
	ring.requests = uring_map(&ring, ring.layout.sq_entries * sizeof(*ring.requests),
				  IORING_OFF_SQES);
	return ring;
}

static inline _Atomic unsigned int *uring_index(struct uring *ring, unsigned int offset)
{
	return (_Atomic unsigned int *)(ring->rings + offset);
}

static inline void uring_submit(struct uring *ring, struct io_uring_sqe request)
{
	_Atomic unsigned int *tail = uring_index(ring, ring->layout.sq_off.tail);

	ring->requests[*tail % ring->layout.sq_entries] = request;
	++*tail;
	expect(syscall(SYS_io_uring_enter, ring->fd, 1, 0, 0, NULL, 0) == 1);
}

static inline bool uring_has_completion(struct uring *ring)
{
	return *uring_index(ring, ring->layout.cq_off.head) !=
	       *uring_index(ring, ring->layout.cq_off.tail);
}

static inline struct completion uring_wait(struct uring *ring)
{
	struct io_uring_cqe *completions = (void *)(ring->rings + ring->layout.cq_off.cqes);
	_Atomic unsigned int *head = uring_index(ring, ring->layout.cq_off.head);
	struct completion completion;

	while (!uring_has_completion(ring))
		expect(syscall(SYS_io_uring_enter, ring->fd, 0, 1, IORING_ENTER_GETEVENTS, NULL,
			       0) >= 0 || errno == EINTR);
	completions += *head % ring->layout.cq_entries;
	completion = (struct completion){ completions->res, completions->flags };
	++*head;
	return completion;
}

#endif /* URING_H */
