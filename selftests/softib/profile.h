/* SPDX-License-Identifier: GPL-2.0 */
/* The limits and refusals of an adapter: softib's own, or those of a real driver. */
#ifndef SOFTIB_PROFILE_H
#define SOFTIB_PROFILE_H

#include <rdma/ib_verbs.h>

enum softib_resource {
	SOFTIB_PDS,
	SOFTIB_MRS,
	SOFTIB_QPS,
	SOFTIB_CQS,
	SOFTIB_RESOURCES
};

struct softib_profile {
	enum rdma_driver_id driver_id;
	u32 max[SOFTIB_RESOURCES];
	int exhausted[SOFTIB_RESOURCES];	/* the errno beyond @max */
	bool counts_dma_mrs;			/* a PD's own key takes an MR */
	u32 max_qp_wr;
	u32 max_cqe;
	u32 max_send_sge;
	u32 max_recv_sge;
	u32 min_sge_rd;
	u32 max_sge_rd;
	u32 max_sgl_rd;				/* not enforced, but counted in wide_reads */
	u32 max_qp_rd_atom;
	u32 max_qp_init_rd_atom;
	u32 max_fast_reg_page_list_len;		/* with 0, IB_WR_REG_MR is refused */
	u64 page_size_cap;
	u32 max_inline;				/* of a new QP */
	u32 max_inline_post;			/* of a post, whatever the QP was granted */
	int inline_error;			/* of a post that is too long */
	/* Changes cap->max_inline_data from what is asked to what is granted. */
	int (*grant_inline)(const struct softib_profile *profile, struct ib_qp_cap *cap);
	bool no_local_inv;
};

/* The profile that the module's parameters give an adapter that is added now. */
void softib_profile_get(struct softib_profile *profile);

#endif /* SOFTIB_PROFILE_H */
