# SPDX-License-Identifier: GPL-2.0
# The commands. Kbuild says what the module is made of.

ifdef KDIR
kbuild = scripts/kbuild/make $(abspath $(KDIR)) $(CURDIR) $(CURDIR)/build/module

all:
	@scripts/kbuild/check-kdir $(KDIR)
	+@$(kbuild) modules
	@echo "The module is build/module/rdma_ferry.ko"

modules_install: all
	+@$(kbuild) modules_install
else
all:
	@scripts/build --kernel $(or $(KERNEL),stock) all

modules_install:
	$(error Name the kernel to install for, as in KDIR=/lib/modules/$$(uname -r)/build)
endif

demo:
	@scripts/vm selftests/demo.sh

test:
	@scripts/test $(if $(KERNEL),--kernel $(KERNEL)) $(TESTS)

lint bench docs:
	@scripts/$@

clean:
	rm -rf build

help:
	@echo 'make                  build the module, tools and tests for a guest (KERNEL=stock|debug)'
	@echo 'make KDIR=DIR         build the module against your own kernel tree'
	@echo 'make modules_install  and install it (needs KDIR)'
	@echo 'make demo             boot a guest, resolve paths and send messages'
	@echo 'make test             run all tests, or TESTS="FILE|DIR..." (KERNEL=stock|debug)'
	@echo 'make lint             run the linters'
	@echo 'make bench            run the benchmarks, into build/bench.json'
	@echo 'make docs             build the manual, into build/docs/html'
	@echo 'make clean            remove build/, but keep the cache of kernels'

.PHONY: all modules_install demo test lint bench docs clean help
.NOTPARALLEL:
