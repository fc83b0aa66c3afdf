# SPDX-License-Identifier: GPL-2.0
# The commands. Kbuild says what the module is made of.

include scripts/config/settings

# With no kernel named, build for the running one if Ferry can, and else for a guest.
ifeq ($(KDIR)$(KERNEL),)
running := $(filter $(KERNEL_SERIES).% $(KERNEL_SERIES)-%,$(shell uname -r))
configs := /lib/modules/$(running)/build/.config /boot/config-$(running)
KDIR := $(and $(running),$(shell grep -sx CONFIG_RUST=y $(configs)),/lib/modules/$(running)/build)
endif

ifdef KDIR
# KDIR itself, or a tree with the Rust metadata that it lacks.
prepared := $(CURDIR)/build/module/kernel
kbuild = scripts/kbuild/make $(prepared) $(CURDIR) $(CURDIR)/build/module
built := build/module build/cargo/release

all: modules tools

modules:
	@scripts/kbuild/check-kdir $(KDIR)
	+@scripts/kbuild/prepare $(abspath $(KDIR)) $(prepared)
	+@$(kbuild) modules
	@echo "The modules are build/module/rdma_ferry.ko and rdma_ferry_sock.ko"

tools:
	+@$(MAKE) --no-print-directory -C rust/user

modules_install: modules
	+@$(kbuild) modules_install

# It builds nothing, since root seldom has the compilers.
install:
	@scripts/package/install $(KDIR) $(built)

deb: all
	@scripts/package/deb $(prepared) $(built) build/deb
else
guest := $(or $(KERNEL),stock)
deb_variables := SIGN_KEY SIGN_CERT DEB_REVISION DEBFULLNAME DEBEMAIL

all:
	@scripts/build --kernel $(guest) all

modules tools:
	@scripts/build --kernel $(guest) $(@:modules=module)

install modules_install:
	$(error This needs Linux $(KERNEL_SERIES) with CONFIG_RUST: run it, or name its build directory with KDIR=)

deb: modules tools
	@scripts/in-root env $(foreach name,$(deb_variables),$(name)='$($(name))') \
		scripts/package/deb "$$(scripts/kdir $(guest))" build/$(guest)/module build/bin build/deb
endif

uninstall:
	@scripts/package/uninstall

demo:
	@scripts/vm selftests/demo.sh

test:
	@scripts/test $(if $(KERNEL),--kernel $(KERNEL)) $(TESTS)

soak:
	@scripts/soak $(if $(SEED),--seed $(SEED)) $(if $(MINUTES),--minutes $(MINUTES))

lint bench docs:
	@scripts/$@

clean:
	rm -rf build

help:
	@echo 'make                  build for the running kernel if it is $(KERNEL_SERIES) with Rust, else for a guest'
	@echo 'make KDIR=DIR         build the module against that kernel tree, and the tools'
	@echo 'make KERNEL=NAME      build the module, tools and tests for a guest (stock|debug)'
	@echo 'make modules, tools   build only that part'
	@echo 'make install          install what make has built (PREFIX, DESTDIR, SIGN_KEY, SIGN_CERT)'
	@echo 'make uninstall        remove it again'
	@echo 'make modules_install  install only the module, as Kbuild does'
	@echo 'make deb              build Debian packages, into build/deb'
	@echo 'make demo             boot a guest, resolve paths, send messages, and cut a cable under a program'
	@echo 'make test             run the tests, or TESTS="FILE|DIR..." (KERNEL=stock|debug)'
	@echo 'make soak             inject random faults (MINUTES=30, SEED=N), and run the long forms of tests'
	@echo 'make lint             run the linters'
	@echo 'make bench            run the benchmarks, into build/bench.json'
	@echo 'make docs             build the manual, into build/docs/html'
	@echo 'make clean            remove build/, but keep the cache of kernels'

.PHONY: all modules tools install uninstall modules_install deb
.PHONY: demo test soak lint bench docs clean help
.NOTPARALLEL:
