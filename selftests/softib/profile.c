// SPDX-License-Identifier: GPL-2.0
/*
 * The drivers' profiles, and the parameters that choose a profile. Each profile sets the values
 * that its driver's source, under drivers/infiniband/hw/, fixes or bounds. A value that only the
 * firmware knows stays as in softib's own profile, unless it is marked as a guess.
 */
#include <linux/module.h>
#include <linux/sizes.h>

#include "profile.h"

#define SOFTIB_SPEC_MAX		256
/* Keeps the sizes that are computed from a limit far from overflow. */
#define SOFTIB_LIMIT_MAX	SZ_16M

#define BNXT_RE_WQE_HEADER	32

static int grant_as_asked(const struct softib_profile *p, struct ib_qp_cap *cap)
{
	return cap->max_inline_data > p->max_inline ? -EINVAL : 0;
}

static void set_exhausted(struct softib_profile *p, int pd, int mr, int qp, int cq)
{
	p->exhausted[SOFTIB_PDS] = pd;
	p->exhausted[SOFTIB_MRS] = mr;
	p->exhausted[SOFTIB_QPS] = qp;
	p->exhausted[SOFTIB_CQS] = cq;
}

static void set_sges(struct softib_profile *p, u32 count)
{
	p->max_send_sge = count;
	p->max_recv_sge = count;
	p->max_sge_rd = count;
}

static void profile_softib(struct softib_profile *p)
{
	*p = (struct softib_profile) {
		.driver_id = RDMA_DRIVER_UNKNOWN,
		.max = { [0 ... SOFTIB_RESOURCES - 1] = SZ_1M },
		.max_qp_wr = 8192,
		.max_cqe = SZ_64K,
		.max_qp_rd_atom = 16,
		.max_qp_init_rd_atom = 16,
		.max_fast_reg_page_list_len = 512,
		.page_size_cap = PAGE_SIZE,
		.max_inline = 512,
		.max_inline_post = U32_MAX,
		.inline_error = -EINVAL,
		.grant_inline = grant_as_asked,
	};
	set_exhausted(p, -ENOMEM, -ENOMEM, -ENOMEM, -ENOMEM);
	set_sges(p, 16);
}

/* mlx5/main.c, qp.c and wr.c; mlx5_core's main.c and cmd.c. */
static void profile_mlx5(struct softib_profile *p)
{
	p->driver_id = RDMA_DRIVER_MLX5;
	p->max[SOFTIB_QPS] = SZ_256K;
	p->counts_dma_mrs = true;
	p->max_send_sge = 30;
	p->max_sge_rd = 30;
	p->inline_error = -ENOMEM;
	/* Guesses. The inline size is what a WQE of 1 KiB leaves. */
	p->max_recv_sge = 30;
	p->page_size_cap = ~(u64)(SZ_4K - 1);
	p->max_sgl_rd = 3;
	p->max_fast_reg_page_list_len = SZ_64K;
	p->max_inline = 888;
}

/* The E810: irdma/user.h, defs.h, main.h, hw.c, icrdma_hw.[ch] and verbs.c. */
static void profile_irdma(struct softib_profile *p)
{
	p->driver_id = RDMA_DRIVER_IRDMA;
	p->max[SOFTIB_PDS] = SZ_256K;
	p->max[SOFTIB_QPS] = SZ_256K;
	set_exhausted(p, -EOVERFLOW, -ENOMEM, -EOVERFLOW, -EOVERFLOW);
	p->max_qp_wr = 4063;
	set_sges(p, 13);
	p->max_qp_rd_atom = 127;
	p->max_qp_init_rd_atom = 255;
	p->max_fast_reg_page_list_len = SZ_256K;
	p->page_size_cap = SZ_4K | SZ_2M | SZ_1G;
	p->max_inline = 101;
}

/* A QP that asks for inline data gets all the room of its WQE, in units of the header. */
static int grant_bnxt_re(const struct softib_profile *p, struct ib_qp_cap *cap)
{
	u32 room;

	if (!cap->max_inline_data)
		return 0;
	if (cap->max_inline_data > p->max_inline)
		return -EINVAL;

	room = max_t(u32, cap->max_inline_data, cap->max_send_sge * sizeof(struct ib_sge));
	room = ALIGN(room, BNXT_RE_WQE_HEADER);
	if (room > p->max_inline)
		return -EINVAL;
	cap->max_inline_data = room;
	return 0;
}

/* With WQEs of variable size: bnxt_re/bnxt_re.h, ib_verbs.c and qplib_*. */
static void profile_bnxt_re(struct softib_profile *p)
{
	p->driver_id = RDMA_DRIVER_BNXT_RE;
	p->max[SOFTIB_PDS] = SZ_64K;
	p->max[SOFTIB_MRS] = SZ_256K;
	p->max[SOFTIB_QPS] = SZ_64K;
	p->max[SOFTIB_CQS] = SZ_64K;
	set_exhausted(p, -ENOMEM, -EIO, -EIO, -EIO);
	p->max_qp_wr = 4351;
	set_sges(p, 13);
	p->max_qp_rd_atom = 126;
	p->max_qp_init_rd_atom = 126;
	p->page_size_cap = 0x7ffff000;
	p->max_inline = 208;
	p->max_inline_post = 96;
	p->grant_inline = grant_bnxt_re;
}

/* hns caps an inline size that is too large, and does not refuse it. */
static int grant_hns(const struct softib_profile *p, struct ib_qp_cap *cap)
{
	if (cap->max_inline_data)
		cap->max_inline_data = min_t(u64, roundup_pow_of_two(cap->max_inline_data),
					     p->max_inline);
	return 0;
}

/* HIP09: hns/hns_roce_{main,pd,mr,qp,cq}.c, hns_roce_hw_v2.[ch] and hns_roce_device.h. */
static void profile_hns(struct softib_profile *p)
{
	p->driver_id = RDMA_DRIVER_HNS;
	set_exhausted(p, -ENOMEM, -ENOMEM, -ENOSPC, -ENOSPC);
	p->counts_dma_mrs = true;
	p->page_size_cap = 0xffff000;
	p->grant_inline = grant_hns;
	p->no_local_inv = true;
}

static void profile_hns_hip08(struct softib_profile *p)
{
	profile_hns(p);
	p->max_fast_reg_page_list_len = 0;
	/* A guess: what fits into the WQE itself. */
	p->max_inline = 32;
}

/* ionic/ionic_ibdev.[ch], ionic_res.h, ionic_queue.h and ionic_lif_cfg.h. */
static void profile_ionic(struct softib_profile *p)
{
	p->driver_id = RDMA_DRIVER_IONIC;
	p->max[SOFTIB_PDS] = 1024;
	set_exhausted(p, -ENOSPC, -ENOSPC, -ENOSPC, -ENOSPC);
	p->counts_dma_mrs = true;
	p->max_qp_wr = 65535;
	p->max_cqe = 65435;
	set_sges(p, 8);
	p->page_size_cap = SZ_4K | SZ_2M | SZ_1G;
}

/* erdma/erdma_verbs.[ch], erdma_hw.h and erdma_qp.c. */
static void profile_erdma(struct softib_profile *p)
{
	p->driver_id = RDMA_DRIVER_ERDMA;
	p->max[SOFTIB_PDS] = SZ_128K;
	set_exhausted(p, -ENOSPC, -ENOSPC, -ENOMEM, -EBUSY);
	p->max_send_sge = 6;
	p->max_recv_sge = 1;
	p->min_sge_rd = 1;
	p->max_sge_rd = 1;
	p->max_qp_rd_atom = 128;
	p->max_qp_init_rd_atom = 128;
	p->page_size_cap = 0x7ffff000;
	p->max_inline = 96;
}

static const struct {
	const char *name;
	void (*apply)(struct softib_profile *profile);
} drivers[] = {
	{ "softib", profile_softib },
	{ "mlx5", profile_mlx5 },
	{ "irdma", profile_irdma },
	{ "bnxt_re", profile_bnxt_re },
	{ "hns", profile_hns },
	{ "hns_hip08", profile_hns_hip08 },
	{ "ionic", profile_ionic },
	{ "erdma", profile_erdma },
};

#define LIMIT(name, field)	{ name, offsetof(struct softib_profile, field) }

static const struct {
	const char *name;
	size_t offset;				/* of a u32 */
} limits[] = {
	LIMIT("max_pd", max[SOFTIB_PDS]),
	LIMIT("max_mr", max[SOFTIB_MRS]),
	LIMIT("max_qp", max[SOFTIB_QPS]),
	LIMIT("max_cq", max[SOFTIB_CQS]),
	LIMIT("max_qp_wr", max_qp_wr),
	LIMIT("max_send_sge", max_send_sge),
	LIMIT("max_sge_rd", max_sge_rd),
	LIMIT("max_sgl_rd", max_sgl_rd),
	LIMIT("max_fast_reg_page_list_len", max_fast_reg_page_list_len),
	LIMIT("max_inline", max_inline),
};

static int softib_profile_override(struct softib_profile *profile, char *setting)
{
	const char *name = strsep(&setting, "=");
	u32 value;
	int i;

	if (!setting || kstrtou32(setting, 0, &value) || value > SOFTIB_LIMIT_MAX)
		return -EINVAL;

	for (i = 0; i < ARRAY_SIZE(limits); i++) {
		if (!strcmp(name, limits[i].name)) {
			*(u32 *)((void *)profile + limits[i].offset) = value;
			return 0;
		}
	}
	return -EINVAL;
}

/* @spec is DRIVER[,LIMIT=VALUE...], and is shorter than SOFTIB_SPEC_MAX. */
static int softib_profile_parse(struct softib_profile *profile, const char *spec)
{
	char copy[SOFTIB_SPEC_MAX], *rest = copy;
	const char *name;
	int i, err = -EINVAL;

	strscpy(copy, spec);
	name = strsep(&rest, ",");
	profile_softib(profile);
	for (i = 0; i < ARRAY_SIZE(drivers); i++) {
		if (sysfs_streq(name, drivers[i].name)) {
			drivers[i].apply(profile);
			err = 0;
		}
	}
	while (rest && !err)
		err = softib_profile_override(profile, strsep(&rest, ","));
	return err;
}

static char chosen[SOFTIB_SPEC_MAX] = "softib";

static int softib_profile_choose(const char *spec, const struct kernel_param *param)
{
	struct softib_profile profile;

	if (strlen(spec) >= sizeof(chosen) || softib_profile_parse(&profile, spec))
		return -EINVAL;

	strscpy(chosen, spec);
	strim(chosen);
	return 0;
}

static int softib_profile_show(char *buffer, const struct kernel_param *param)
{
	return sysfs_emit(buffer, "%s\n", chosen);
}

static const struct kernel_param_ops profile_ops = {
	.set = softib_profile_choose,
	.get = softib_profile_show,
};
module_param_cb(profile, &profile_ops, NULL, 0644);
MODULE_PARM_DESC(profile, "DRIVER[,LIMIT=VALUE...] for adapters that are added");

static ulong page_size_cap;
module_param(page_size_cap, ulong, 0644);
MODULE_PARM_DESC(page_size_cap, "Unless 0, replaces the profile's mask of MR page sizes");

void softib_profile_get(struct softib_profile *profile)
{
	kernel_param_lock(THIS_MODULE);
	softib_profile_parse(profile, chosen);
	if (page_size_cap)
		profile->page_size_cap = page_size_cap;
	kernel_param_unlock(THIS_MODULE);
}
