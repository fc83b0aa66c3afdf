# SPDX-License-Identifier: GPL-2.0
# Builds and installs ferry and ferryd, with their manual pages, completions and units.

PREFIX ?= /usr/local
RST2MAN ?= rst2man

top := $(abspath ../..)
target := $(top)/build/cargo
BINARIES ?= $(target)/release
to := $(DESTDIR)$(PREFIX)

all:
	cargo build --release --locked --target-dir $(target)

# $(call generate,FILE,COMMAND)
generate = install -D -m 644 /dev/null $(to)/$(1) && $(2) >$(to)/$(1)

install:
	install -D -t $(to)/bin $(BINARIES)/ferry
	install -D -t $(to)/sbin $(BINARIES)/ferryd
	install -D -m 644 -t $(to)/lib/systemd/system ferryd/dist/ferryd.service ferryd/dist/ferryd.socket
	install -D -m 644 ferryd/dist/ferryd.sysusers $(to)/lib/sysusers.d/ferryd.conf
	install -D -m 644 -t $(to)/lib/udev/rules.d ferryd/dist/90-ferryd-umad.rules
	install -D -m 644 -t $(to)/share/doc/ferry ferryd/dist/ferryd.toml
	$(call generate,share/man/man8/ferry.8,$(RST2MAN) --strict $(top)/Documentation/ferry.rst)
	$(call generate,share/man/man8/ferryd.8,$(RST2MAN) --strict $(top)/Documentation/resolver.rst)
	$(call generate,share/bash-completion/completions/ferry,$(BINARIES)/ferry completions bash)
	$(call generate,share/bash-completion/completions/ferryd,$(BINARIES)/ferryd --completions bash)
	$(call generate,share/zsh/site-functions/_ferry,$(BINARIES)/ferry completions zsh)
	$(call generate,share/zsh/site-functions/_ferryd,$(BINARIES)/ferryd --completions zsh)
	$(call generate,share/fish/vendor_completions.d/ferry.fish,$(BINARIES)/ferry completions fish)
	$(call generate,share/fish/vendor_completions.d/ferryd.fish,$(BINARIES)/ferryd --completions fish)

.PHONY: all install
