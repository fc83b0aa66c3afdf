# SPDX-License-Identifier: GPL-2.0
# Builds the selftests for the running kernel, and runs them with kselftest's
# runner. 'make test' at the top does not use this: it runs them in guests.

KDIR ?= /lib/modules/$(shell uname -r)/build
FERRY_LINUX ?= $(or $(realpath $(KDIR)/source),$(abspath $(KDIR)))
build := $(abspath ../build)
export FERRY_LINUX
export PATH := $(build)/programs:$(PATH)

# Deeper directories hold scenarios that tests source, and the test that needs two guests.
TEST_PROGS := $(filter-out bench/% lib/%,$(wildcard */*.sh))

sources := $(shell find . -name '*.user.c')
programs := $(patsubst %.user.c,$(build)/programs/%,$(notdir $(sources)))
vpath %.user.c $(dir $(sources))

kbuild = ../scripts/kbuild/make $(build)/module/kernel $(CURDIR) $(build)/selftests \
	KBUILD_EXTRA_SYMBOLS=$(build)/module/Module.symvers

all: $(programs)
	+@$(MAKE) -C .. KDIR=$(abspath $(KDIR)) modules
	+@$(kbuild) modules

modules_install: all
	+@$(kbuild) modules_install

$(build)/programs/%: %.user.c $(wildcard */*.h)
	@mkdir -p $(@D)
	$(CC) -O2 -Wall -pthread -I../include/uapi $(CFLAGS) -o $@ $<

# The runner looks for the settings below BASE_DIR, by the directory's name.
run_tests: SHELL := /bin/bash
run_tests: $(programs)
	@BASE_DIR=$(FERRY_LINUX)/tools/testing/selftests; . $$BASE_DIR/kselftest/runner.sh; \
	kselftest_override_timeout=$$(sed -n 's/^timeout=//p' settings); \
	ktap_print_header; ktap_set_plan $(words $(TEST_PROGS)); \
	run_many $(abspath $(TEST_PROGS)); ktap_finished

clean:
	$(RM) -r $(build)/programs $(build)/selftests

.PHONY: all modules_install run_tests clean
