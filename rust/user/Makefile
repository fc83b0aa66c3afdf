# SPDX-License-Identifier: GPL-2.0
# Builds and installs ferry, ferryd and the library that `ferry run` preloads, with their manual
# pages, completions and units.

PREFIX ?= /usr/local
RST2MAN ?= rst2man
CFLAGS ?= -O2 -Wall -Wextra

top := $(abspath ../..)
target := $(top)/build/cargo
profile := release
built := $(target)/$(profile)
BINARIES ?= $(built)
# Programs that run on this machine, to print the completions.
NATIVE_BINARIES ?= $(if $(CROSS_COMPILE),$(target)/release,$(BINARIES))
to := $(DESTDIR)$(PREFIX)
library := libferry-preload.so
socket_header := $(top)/include/uapi/rdma/ferry_socket.h

# CROSS_COMPILE=aarch64-linux-gnu- builds for that architecture, as it does for the kernel.
ifdef CROSS_COMPILE
triple := $(firstword $(subst -, ,$(notdir $(CROSS_COMPILE))))-unknown-linux-gnu
built := $(target)/$(triple)/$(profile)
CC := $(CROSS_COMPILE)gcc
cross_flags := --target $(triple) --config 'target.$(triple).linker="$(CC)"'
export TARGET_CC := $(CC)
endif

all: $(built)/$(library)
	cargo build --profile $(profile) --locked --target-dir $(target) $(cross_flags) $(CARGO_FLAGS)

# Beside ferry, which looks for it there. With -z now, no signal handler runs the dynamic linker.
$(built)/$(library): $(wildcard preload/*.[ch]) $(socket_header) Makefile
	mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -I$(top)/include/uapi -shared -fPIC -Wl,-z,now $(LDFLAGS) \
		-o $@ $(filter %.c,$^) -ldl

# $(call generate,FILE,COMMAND)
generate = install -D -m 644 /dev/null $(to)/$(1) && $(2) >$(to)/$(1)

install:
	install -D -t $(to)/bin $(BINARIES)/ferry
	install -D -t $(to)/sbin $(BINARIES)/ferryd
	install -D -m 644 -t $(to)/lib/ferry $(BINARIES)/$(library)
	install -D -m 644 -t $(to)/include/rdma $(socket_header)
	install -D -m 644 -t $(to)/lib/systemd/system ferryd/dist/ferryd.service ferryd/dist/ferryd.socket
	install -D -m 644 ferryd/dist/ferryd.sysusers $(to)/lib/sysusers.d/ferryd.conf
	install -D -m 644 -t $(to)/lib/udev/rules.d ferryd/dist/90-ferryd-umad.rules
	install -D -m 644 -t $(to)/share/doc/ferry ferryd/dist/ferryd.toml ferryd/dist/nginx-*.conf
	$(call generate,share/man/man7/ferry-socket.7,$(RST2MAN) --strict \
		$(top)/Documentation/ferry-socket.rst)
	$(call generate,share/man/man8/ferry.8,$(RST2MAN) --strict $(top)/Documentation/ferry.rst)
	$(call generate,share/man/man8/ferryd.8,$(RST2MAN) --strict $(top)/Documentation/resolver.rst)
	$(call generate,share/bash-completion/completions/ferry,$(NATIVE_BINARIES)/ferry completions bash)
	$(call generate,share/bash-completion/completions/ferryd,$(NATIVE_BINARIES)/ferryd --completions bash)
	$(call generate,share/zsh/site-functions/_ferry,$(NATIVE_BINARIES)/ferry completions zsh)
	$(call generate,share/zsh/site-functions/_ferryd,$(NATIVE_BINARIES)/ferryd --completions zsh)
	$(call generate,share/fish/vendor_completions.d/ferry.fish,$(NATIVE_BINARIES)/ferry completions fish)
	$(call generate,share/fish/vendor_completions.d/ferryd.fish,$(NATIVE_BINARIES)/ferryd --completions fish)

.PHONY: all install
