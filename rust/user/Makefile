# SPDX-License-Identifier: GPL-2.0
# Builds and installs ferry, ferryd and the library that `ferry run` preloads, with their manual
# pages, completions and units.

PREFIX ?= /usr/local
RST2MAN ?= rst2man
CFLAGS ?= -O2 -Wall -Wextra

top := $(abspath ../..)
target := $(top)/build/cargo
BINARIES ?= $(target)/release
to := $(DESTDIR)$(PREFIX)
library := libferry-preload.so
socket_header := $(top)/include/uapi/rdma/ferry_socket.h

all: preload
	cargo build --release --locked --target-dir $(target)

preload: $(target)/release/$(library)

# Beside ferry, which looks for it there. With -z now, no signal handler runs the dynamic linker.
$(target)/release/$(library): $(wildcard preload/*.[ch]) $(socket_header) Makefile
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
	$(call generate,share/bash-completion/completions/ferry,$(BINARIES)/ferry completions bash)
	$(call generate,share/bash-completion/completions/ferryd,$(BINARIES)/ferryd --completions bash)
	$(call generate,share/zsh/site-functions/_ferry,$(BINARIES)/ferry completions zsh)
	$(call generate,share/zsh/site-functions/_ferryd,$(BINARIES)/ferryd --completions zsh)
	$(call generate,share/fish/vendor_completions.d/ferry.fish,$(BINARIES)/ferry completions fish)
	$(call generate,share/fish/vendor_completions.d/ferryd.fish,$(BINARIES)/ferryd --completions fish)

.PHONY: all preload install
