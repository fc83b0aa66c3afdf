# SPDX-License-Identifier: GPL-2.0
# Builds lib.rs, and gives it as the crate `kernel` to each object that ferry_use_compat names.

include $(dir $(lastword $(MAKEFILE_LIST)))probes.mk

ferry_compat_metadata := $(ferry_compat)/libferry_compat.rmeta

# $(call ferry_library,NAME,SOURCE): a crate of which only the metadata is used. Its users thus have
# to instantiate all generics themselves. Without the object, rustc would leave out inline functions.
# Several directories may build the crate at once, so each keeps rustc's temporary files to itself.
ferry_library = $(rust_flags) -Zcrate-attr=no_std -Zshare-generics=n -Zunstable-options \
	--sysroot=/dev/null -L $(objtree)/rust/ --crate-type rlib --crate-name $(1) \
	--out-dir $(ferry_compat) \
	--emit=metadata=$(ferry_compat)/lib$(1).rmeta,obj=$(ferry_compat)/$(1).unused $(2)

quiet_cmd_ferry_compat = $(RUSTC_OR_CLIPPY_QUIET) L $@
      cmd_ferry_compat = $(RUSTC_OR_CLIPPY) $(call ferry_library,ferry_compat,$<) \
	--extern linux=$(objtree)/rust/libkernel.rmeta @$(ferry_compat)/cfg $(ferry_compat_flags)

$(ferry_compat_metadata): $(ferry_compat_dir)/lib.rs $(wildcard $(ferry_compat_dir)/*.rs) \
		$(ferry_compat)/cfg FORCE
	+$(call if_changed,ferry_compat)

targets += ferry_compat/libferry_compat.rmeta

# $(call ferry_use_compat,OBJECT...)
ferry_use_compat = $(foreach object,$(1), \
	$(eval RUSTFLAGS_$(object) += --extern kernel=$(ferry_compat_metadata) -L $(ferry_compat)) \
	$(eval $(obj)/$(object) $(obj)/$(object:.o=.rmeta): $(ferry_compat_metadata)))
