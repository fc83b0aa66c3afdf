/* SPDX-License-Identifier: GPL-2.0 */
/* Test cases in a module. Define CASE_FIXTURE first, as the type that the cases work on. */
#ifndef SELFTESTS_CASES_H
#define SELFTESTS_CASES_H

#include <linux/printk.h>
#include <linux/types.h>

/* A case returns true if it passes, and leaves the cleaning up to its caller. */
struct test_case {
	const char *name;
	bool (*run)(CASE_FIXTURE *fixture);
	bool unlisted;
};

/* The function's name is the case's title. An array of cases ends with {}. */
#define CASE(function)		{ #function, function }
/* A case that "cases" omits: a script runs it by name, with set-up or checks of its own. */
#define UNLISTED_CASE(function)	{ #function, function, true }

static inline bool expect_equal(long found, long wanted, const char *what,
				const char *function, int line)
{
	if (found != wanted)
		pr_err(KBUILD_MODNAME ": %s, line %d: %s is %ld, not %ld\n", function, line, what,
		       found, wanted);
	return found == wanted;
}

#define EQUAL(found, wanted)	expect_equal(found, wanted, #found, __func__, __LINE__)
#define TRUE(condition)		EQUAL(!!(condition), 1)

#endif /* SELFTESTS_CASES_H */
