// SPDX-License-Identifier: GPL-2.0

//! Module parameters, as `module_param_cb()` declares them.
//!
//! The parameters of `module!` are not used because they take only plain integers and booleans, and
//! have no file in sysfs. They also fail the load if they are given twice, and modprobe passes each
//! `options` line twice to a module that has an `install` rule.
//!
//! C header: [`include/linux/moduleparam.h`](srctree/include/linux/moduleparam.h)

use crate::bindings::{self, kernel_param, kernel_param_ops};
use core::{fmt, marker::PhantomData, ptr};
use kernel::{
    error::from_result, module_param::KernelParam, page::PAGE_SIZE, prelude::*, str::Formatter,
    types::NotThreadSafe,
};

/// A value that can be given as the module is loaded, and read in sysfs.
pub(crate) trait Parameter: Sync + 'static {
    /// Parses and keeps a value. Called before the module's `init`, each time that the parameter is
    /// given.
    fn store(&self, text: &str) -> Result;

    /// Writes the value for sysfs, without a newline. Called under the [`Lock`].
    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result;
}

/// The C callbacks for a parameter of type `T`.
struct Adapter<T>(PhantomData<T>);

impl<T: Parameter> Adapter<T> {
    const OPS: kernel_param_ops = kernel_param_ops {
        flags: 0,
        set: Some(Self::set),
        get: Some(Self::get),
        free: None,
    };

    /// # Safety
    ///
    /// `param` must be from [`describe`] for a `T`.
    unsafe fn value(param: *const kernel_param) -> &'static T {
        // SAFETY: The caller passes a parameter from `describe`, which has set `arg` to a `&'static
        // T`.
        unsafe { &*(*param).__bindgen_anon_1.arg.cast() }
    }

    /// # Safety
    ///
    /// Only the kernel may call this, as the `set` of [`Self::OPS`].
    unsafe extern "C" fn set(text: *const c_char, param: *const kernel_param) -> c_int {
        // SAFETY: The kernel passes a C string, which is not null because `OPS` lacks
        // `KERNEL_PARAM_OPS_FL_NOARG`. Only `describe` makes parameters with these operations.
        let (text, value) = unsafe { (CStr::from_char_ptr(text), Self::value(param)) };
        from_result(|| value.store(text.to_str().map_err(|_| EINVAL)?).map(|()| 0))
    }

    /// # Safety
    ///
    /// Only the kernel may call this, as the `get` of [`Self::OPS`].
    unsafe extern "C" fn get(page: *mut c_char, param: *const kernel_param) -> c_int {
        // SAFETY: `sysfs_kf_seq_show()` passes a zeroed buffer of a whole page, which nothing else
        // uses during the call.
        let page = unsafe { core::slice::from_raw_parts_mut(page.cast(), PAGE_SIZE) };
        // SAFETY: Only `describe` makes parameters with these operations.
        let value = unsafe { Self::value(param) };
        let mut out = Formatter::new(page);
        from_result(|| {
            value.show(&mut out)?;
            fmt::Write::write_char(&mut out, '\n')?;
            Ok(out.bytes_written() as c_int)
        })
    }
}

/// Builds the `kernel_param` for [`module_parameter`]. `name` ends with a NUL.
pub(crate) const fn describe<T: Parameter>(name: &'static [u8], value: &'static T) -> KernelParam {
    assert!(matches!(name.last(), Some(0)));
    KernelParam::new(kernel_param {
        name: name.as_ptr().cast(),
        mod_: &raw mut bindings::__this_module,
        ops: &Adapter::<T>::OPS,
        perm: 0o444,
        level: -1,
        flags: 0,
        __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
            arg: ptr::from_ref(value).cast_mut().cast(),
        },
    })
}

/// The length of what [`join`] returns, including the NUL.
pub(crate) const fn joined_len(parts: &[&str]) -> usize {
    match parts {
        [] => 1,
        [first, rest @ ..] => first.len() + joined_len(rest),
    }
}

/// Joins `parts` into a C string, for [`module_parameter`]. `concat!` takes only literals.
pub(crate) const fn join<const LEN: usize>(mut parts: &[&str]) -> [u8; LEN] {
    let (mut bytes, mut len) = ([0; LEN], 0);
    while let [part, rest @ ..] = parts {
        let mut at = 0;
        while at < part.len() {
            bytes[len + at] = part.as_bytes()[at];
            at += 1;
        }
        len += at;
        parts = rest;
    }
    bytes
}

/// Declares a parameter from constants: its name, its line in `modinfo`, and a [`Parameter`].
macro_rules! module_parameter {
    ($name:expr, $help:expr, $value:expr) => {
        const _: () = {
            use $crate::os::parameter::{describe, join, joined_len};

            const INFO_PARTS: &[&str] = &["parm=", $name, ":", $help];
            static NAME: [u8; joined_len(&[$name])] = join(&[$name]);

            #[link_section = ".modinfo"]
            #[used(compiler)]
            static INFO: [u8; joined_len(INFO_PARTS)] = join(INFO_PARTS);

            #[link_section = "__param"]
            #[used(compiler)]
            static PARAMETER: ::kernel::module_param::KernelParam = describe(&NAME, &$value);
        };
    };
}
pub(crate) use module_parameter;

/// Holds the mutex of the module's parameters, which sysfs takes to read a parameter.
pub(crate) struct Lock(NotThreadSafe);

impl Lock {
    pub(crate) fn take() -> Self {
        // SAFETY: `__this_module` is valid for as long as the module's code can run.
        unsafe { bindings::kernel_param_lock(&raw mut bindings::__this_module) };
        Self(NotThreadSafe)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // SAFETY: This task took the mutex, since a `Lock` cannot be sent to another.
        unsafe { bindings::kernel_param_unlock(&raw mut bindings::__this_module) };
    }
}
