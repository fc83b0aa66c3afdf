// SPDX-License-Identifier: GPL-2.0
/*
 * Parses the arguments of a command. A handler takes the arguments that it knows, and then asks
 * args_bad() whether any was malformed or is left over.
 */

#include <linux/kstrtox.h>
#include <linux/math64.h>
#include <linux/string.h>

#include "check.h"

int args_parse(struct check_args *args, char *words)
{
	*args = (struct check_args){ .name = strsep(&words, " ") ?: "" };

	while (words) {
		char *value = strsep(&words, " ");
		const char *key = strsep(&value, "=");

		if (!*key)
			continue;
		if (!value || args->count == CHECK_ARGS_MAX)
			return CHECK_BAD_COMMAND;
		args->pairs[args->count].key = key;
		args->pairs[args->count++].value = value;
	}
	return strlen(args->name) < CHECK_NAME_MAX ? 0 : CHECK_BAD_COMMAND;
}

/* If a key is repeated, its last value counts, so that a script can override a default. */
char *arg_text(struct check_args *args, const char *key)
{
	char *value = NULL;

	for (int i = 0; i < args->count; i++) {
		if (!strcmp(args->pairs[i].key, key)) {
			args->pairs[i].used = true;
			value = args->pairs[i].value;
		}
	}
	return value;
}

u64 arg_number(struct check_args *args, const char *key, u64 otherwise)
{
	const char *text = arg_text(args, key);
	u64 value = otherwise;

	if (text && kstrtou64(text, 0, &value))
		args->bad = true;
	return value;
}

/* @names ends with NULL. */
int arg_choice(struct check_args *args, const char *key, const char *const *names, int otherwise)
{
	const char *text = arg_text(args, key);
	int index = text ? match_string(names, -1, text) : otherwise;

	if (index >= 0)
		return index;
	args->bad = true;
	return otherwise;
}

void arg_sizes(struct check_args *args, const char *key, struct check_sizes *sizes, u32 limit)
{
	char *list = arg_text(args, key);

	*sizes = (struct check_sizes){};
	for (int i = 0; list; i++) {
		char *to = strsep(&list, ",");
		const char *from = strsep(&to, "-");
		u32 first, last;

		if (i == CHECK_RANGES_MAX || kstrtou32(from, 0, &first) ||
		    kstrtou32(to ?: from, 0, &last) || first > last || last > limit) {
			args->bad = true;
			return;
		}
		sizes->ranges[i].first = first;
		sizes->ranges[i].count = last - first + 1;
		sizes->count += last - first + 1;
		sizes->largest = max(sizes->largest, last);
	}
}

bool args_bad(const struct check_args *args)
{
	for (int i = 0; i < args->count; i++) {
		if (!args->pairs[i].used)
			return true;
	}
	return args->bad;
}

u32 sizes_pick(const struct check_sizes *sizes, u64 step)
{
	u32 index;
	int i;

	if (!sizes->count)
		return 0;
	div_u64_rem(step, sizes->count, &index);
	for (i = 0; index >= sizes->ranges[i].count; i++)
		index -= sizes->ranges[i].count;
	return sizes->ranges[i].first + index;
}
