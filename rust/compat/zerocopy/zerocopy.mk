# SPDX-License-Identifier: GPL-2.0
# Gives the crate zerocopy to each object that ferry_use_zerocopy names, if the kernel does not.

ferry_zerocopy_flags := $(ferry_compat)/zerocopy.flags

quiet_cmd_ferry_zerocopy = GEN     $@
      cmd_ferry_zerocopy = if grep -qx zerocopy $(ferry_compat)/lacks; then \
		$< $(ferry_compat) $(filter-out -Zcrate-attr=%,$(call ferry_library,zerocopy)); \
	fi >$@

$(ferry_zerocopy_flags): $(addprefix $(ferry_compat_dir)/zerocopy/,build Cargo.lock) \
		$(ferry_compat)/lacks FORCE
	+$(call if_changed,ferry_zerocopy)

targets += ferry_compat/zerocopy.flags

# The prelude of a kernel that has the crate exports parts of it.
ferry_compat_flags += @$(ferry_zerocopy_flags)
$(ferry_compat_metadata): $(ferry_zerocopy_flags)

# $(call ferry_use_zerocopy,OBJECT...)
ferry_use_zerocopy = $(foreach object,$(1), \
	$(eval RUSTFLAGS_$(object) += @$(ferry_zerocopy_flags)) \
	$(eval $(obj)/$(object) $(obj)/$(object:.o=.rmeta): $(ferry_zerocopy_flags)))
