# SPDX-License-Identifier: GPL-2.0
# The commands. Kbuild says what the module is made of.

include scripts/config/settings

# KERNEL_SERIES, KERNEL_PAGES and RUST_RELEASE select a guest. So does an ARCH that is not the host's.
foreign := $(filter-out $(shell uname -m | sed 's/x86_64/& x86 amd64/; s/aarch64/& arm64/'),$(ARCH))

# With no kernel named, build for the running one if it has Rust and is not too old, and else for
# a guest.
ifeq ($(KDIR)$(KERNEL)$(KERNEL_SERIES)$(KERNEL_PAGES)$(RUST_RELEASE)$(foreign),)
release := $(shell uname -r)
oldest := $(shell echo $(SUPPORTED_SERIES) | sed 's/.*,//')
is_recent := $(shell printf '%s\n' $(oldest) $(release) | sort -CV && echo y)
configs := /lib/modules/$(release)/build/.config /boot/config-$(release)
KDIR := $(and $(is_recent),$(shell grep -sx CONFIG_RUST=y $(configs)),/lib/modules/$(release)/build)
endif

ifdef KDIR
# KDIR itself, or a tree with the Rust metadata that it lacks.
prepared := $(CURDIR)/build/module/kernel
kbuild = scripts/kbuild/make $(prepared) $(CURDIR) $(CURDIR)/build/module
machine := $(firstword $(subst -, ,$(notdir $(CROSS_COMPILE))))
built := build/module build/cargo/$(machine:%=%-unknown-linux-gnu/)release

all: modules tools

modules:
	@scripts/kbuild/check-kdir $(KDIR)
	+@scripts/kbuild/prepare $(abspath $(KDIR)) $(prepared)
	+@$(kbuild) modules
	@echo "The modules are build/module/rdma_ferry.ko and rdma_ferry_sock.ko"

tools:
	+@$(MAKE) --no-print-directory -C rust/user
ifdef CROSS_COMPILE
	+@$(MAKE) --no-print-directory -C rust/user CROSS_COMPILE=
endif

modules_install: modules
	+@$(kbuild) modules_install

# It builds nothing, since root seldom has the compilers.
install:
	@scripts/package/install $(KDIR) $(built)

deb: all
	@scripts/package/deb $(prepared) $(built) build/deb
else
guest := $(or $(KERNEL),stock)

all:
	@scripts/build --kernel $(guest) all

modules tools:
	@scripts/build --kernel $(guest) $(@:modules=module)

install modules_install:
	$(error This needs a kernel that Documentation/kernels.rst lists: run one, or name its build directory with KDIR=)

deb:
	@scripts/build --kernel $(guest) module tools deb
endif

uninstall:
	@scripts/package/uninstall

demo:
	@scripts/build demo
	@scripts/vm --no-build selftests/demo.sh

test:
	@scripts/test $(if $(KERNEL),--kernel $(KERNEL)) $(TESTS)

test-ports:
	@scripts/test-ports $(PORTS)

soak:
	@scripts/soak $(if $(SEED),--seed $(SEED)) $(if $(MINUTES),--minutes $(MINUTES))

lint bench docs:
	@scripts/$@

clean:
	rm -rf build

help:
	@echo 'make                  build for the running kernel if Ferry can, and else for a guest'
	@echo 'make KDIR=DIR         build the module against that kernel tree, and the tools'
	@echo 'make KERNEL=NAME      build the module, tools and tests for a guest (stock|debug)'
	@echo 'make modules, tools   build only that part'
	@echo 'make install          install what make has built (PREFIX, DESTDIR, SIGN_KEY, SIGN_CERT)'
	@echo 'make uninstall        remove it again'
	@echo 'make modules_install  install only the module, as Kbuild does'
	@echo 'make deb              build Debian packages, into build/deb'
	@echo 'make demo             boot a guest, resolve paths, send messages, and cut a cable under a program'
	@echo 'make test             run the tests, or TESTS="FILE|DIR..." (KERNEL=stock|debug)'
	@echo 'make test-ports       run the main tests on the other kernels and on arm64, or on PORTS="NAME..."'
	@echo 'make soak             inject random faults (MINUTES=30, SEED=N), and run the long forms of tests'
	@echo 'make lint             run the linters'
	@echo 'make bench            run the benchmarks, into build/bench.json'
	@echo 'make docs             build the manual, into build/docs/html'
	@echo 'make clean            remove build/, but keep the cache of kernels'
	@echo
	@echo 'These select the guest for any of them: KERNEL_SERIES (one of $(SUPPORTED_SERIES)), ARCH=arm64,'
	@echo 'KERNEL_PAGES=16k (on arm64) and RUST_RELEASE=newest.'

.PHONY: all modules tools install uninstall modules_install deb
.PHONY: demo test test-ports soak lint bench docs clean help
.NOTPARALLEL:
