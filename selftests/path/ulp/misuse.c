// SPDX-License-Identifier: GPL-2.0
/* The verb "misuse" proves that the API refuses bad arguments. Its query must be cached. */
#include "asker.h"

#define EXPECT(wanted, call) do { \
	long found = (call); \
	if (found != (wanted)) \
		asker_print(OUTPUT, "line %d: %ld, not %d\n", __LINE__, found, wanted); \
} while (0)

/* Looks the query up with one member changed. */
#define WITH(member, value) ({ \
	struct ferry_path_query changed = command->query; \
	changed.member = value; \
	ferry_path_lookup(&changed, &path); \
})

static int lookup_name(const char *name, struct ferry_path *path)
{
	struct ferry_path_query query = {
		.size = sizeof(query),
		.dest = { .type = FERRY_DEST_NAME, .name = name },
	};

	return ferry_path_lookup(&query, path);
}

/* Acts as a ULP that was built against a later header. */
static void try_larger_structures(const struct command *command)
{
	struct {
		struct ferry_path_query query;
		u64 more;
	} in = { command->query };
	struct {
		struct ferry_path path;
		u64 more;
	} out = { .path.size = sizeof(out), .more = 7 };

	in.query.size = sizeof(in);
	EXPECT(0, ferry_path_lookup(&in.query, &out.path));
	EXPECT(7, out.more);
	in.more = 1;
	EXPECT(-E2BIG, ferry_path_lookup(&in.query, &out.path));
}

int verb_misuse(const struct command *command)
{
	struct ferry_path path = { .size = sizeof(path) }, small = { .size = sizeof(path) - 1 };
	struct ferry_mcast_attr attr = { .size = sizeof(attr) };
	static char long_name[FERRY_NAME_MAX + 2];
	struct ferry_dest dest;

	EXPECT(0, ferry_path_lookup(&command->query, &path));
	EXPECT(-EINVAL, ferry_path_lookup(NULL, &path));
	EXPECT(-EINVAL, ferry_path_lookup(&command->query, NULL));
	EXPECT(-EINVAL, ferry_path_lookup(&command->query, &small));
	EXPECT(-EINVAL, ferry_path_resolve_sync(&command->query, 0, &small));
	EXPECT(-EINVAL, WITH(size, 8));
	EXPECT(-E2BIG, WITH(size, SIZE_MAX));
	EXPECT(-EINVAL, WITH(dest.type, 0));
	EXPECT(-EINVAL, WITH(flags, 2));
	EXPECT(-EINVAL, WITH(reserved[2], 1));
	EXPECT(-EINVAL, WITH(qos_class, 0x1000));
	EXPECT(-ENODEV, WITH(port, 9));
	EXPECT(-ENODEV, WITH(device, (struct ib_device *)&path));
	EXPECT(-EADDRNOTAVAIL, WITH(pkey, 0x8123));
	try_larger_structures(command);

	memset(long_name, 'a', FERRY_NAME_MAX + 1);
	EXPECT(-EINVAL, lookup_name(long_name, &path));
	EXPECT(-ESRCH, lookup_name(long_name + 1, &path));
	EXPECT(-EINVAL, lookup_name(NULL, &path));
	EXPECT(-EINVAL, lookup_name("two words", &path));
	EXPECT(-EINVAL, ferry_dest_parse("", &dest));

	EXPECT(-EINVAL, ferry_path_resolve(&command->query, 0, GFP_KERNEL, NULL, NULL, NULL));
	EXPECT(false, ferry_path_cancel(0));
	EXPECT(-EINVAL, PTR_ERR(ferry_path_watch(&command->query, NULL, NULL)));
	EXPECT(-EINVAL, PTR_ERR(ferry_notice_subscribe(NULL, NULL)));
	EXPECT(-EINVAL, PTR_ERR(ferry_mcast_join(&attr)));
	EXPECT(-ENODEV, ferry_path_warm(command->query.device, 9, 0, 0));
	asker_print(OUTPUT, "done\n");
	return 0;
}
