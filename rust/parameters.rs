// SPDX-License-Identifier: GPL-2.0

//! The current values of the [settings](crate::settings) and of the module's other parameters.
//!
//! Each setting has one atomic, which its module parameter and netlink both write, and which sysfs
//! and the rest of the module read in any context. The kernel parses parameters before the module's
//! `init`, so they are in force before any ULP runs.

use crate::{
    os::parameter::{self, Parameter},
    proto::msg::roles,
    settings::{Contradiction, Setting, Values, ALL},
};
use core::fmt;
use kernel::{
    prelude::*,
    str::kstrtobool_bytes,
    sync::atomic::{Atomic, Relaxed},
};

/// Indexed by [`Setting::index`]. `echo` is set for each namespace, and its value here is the
/// initial namespace's.
static VALUES: [Atomic<u32>; ALL.len()] = {
    let (mut values, mut index) = ([const { Atomic::new(0) }; ALL.len()], 0);
    while index < ALL.len() {
        values[index] = Atomic::new(ALL[index].initial);
        index += 1;
    }
    values
};

impl Setting {
    pub(crate) fn get(&self) -> u32 {
        VALUES[self.index].load(Relaxed)
    }

    /// Changes the setting, unless that would contradict another setting. `value` must have passed
    /// [`Self::check`].
    ///
    /// The lock keeps two concurrent changes from making a contradiction that neither sees.
    pub(crate) fn set(&self, value: u32, _lock: &parameter::Lock) -> Result<(), Contradiction> {
        Values::new(Self::get).with(self, value).check()?;
        VALUES[self.index].store(value, Relaxed);
        Ok(())
    }
}

impl Parameter for Setting {
    fn store(&self, text: &str) -> Result {
        let value = self.parse(text).map_err(|refusal| {
            pr_err!("{}\n", format_args!("{refusal}"));
            EINVAL
        })?;
        // The other setting of a pair may come later on the command line, so `check_pairs` checks
        // the pairs once all parameters have been parsed.
        VALUES[self.index].store(value, Relaxed);
        Ok(())
    }

    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        if self.is_switch() {
            show_switch(self.get() != 0, out)
        } else {
            write!(out, "{}", self.get())
        }
    }
}

/// Fails if the parameters contradict each other.
pub(crate) fn check_pairs() -> Result {
    Values::new(Setting::get).check().map_err(|contradiction| {
        pr_err!("{}\n", format_args!("{contradiction}"));
        EINVAL
    })
}

/// A parameter that is on or off for as long as the module is loaded.
pub(crate) struct Switch(Atomic<bool>);

impl Switch {
    pub(crate) const fn new(is_on: bool) -> Self {
        Self(Atomic::new(is_on))
    }

    pub(crate) fn value(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Parameter for Switch {
    fn store(&self, text: &str) -> Result {
        kstrtobool_bytes(text.as_bytes()).map(|is_on| self.0.store(is_on, Relaxed))
    }

    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        show_switch(self.value(), out)
    }
}

/// Writes a switch as `ferry get` shows it.
fn show_switch(is_on: bool, out: &mut dyn fmt::Write) -> fmt::Result {
    out.write_str(if is_on { "on" } else { "off" })
}

/// The text of the parameter `ports`, padded with NULs.
///
/// The message service reads the text once, as the module loads, and keeps rules of its own. After
/// that the text is kept only for sysfs. It is stored in atomics so that the static needs no
/// `unsafe`.
pub(crate) struct PortRulesText([Atomic<u64>; (roles::TEXT_MAX + 1) / 8]);

pub(crate) static PORT_RULES: PortRulesText =
    PortRulesText([const { Atomic::new(0) }; (roles::TEXT_MAX + 1) / 8]);

impl PortRulesText {
    pub(crate) fn bytes(&self) -> impl Iterator<Item = u8> + '_ {
        self.0
            .iter()
            .flat_map(|word| word.load(Relaxed).to_ne_bytes())
            .take_while(|&byte| byte != 0)
    }

    /// Replaces the text with one that has passed [`roles::check`]. Once the module has loaded, the
    /// caller must hold the [`parameter::Lock`], so that sysfs never shows a mix of two texts.
    pub(crate) fn set(&self, text: &str) {
        let mut bytes = text.bytes();
        for word in &self.0 {
            word.store(
                u64::from_ne_bytes(core::array::from_fn(|_| bytes.next().unwrap_or(0))),
                Relaxed,
            );
        }
    }
}

impl Parameter for PortRulesText {
    fn store(&self, text: &str) -> Result {
        roles::check(text)
            .map(|()| self.set(text))
            .map_err(|refusal| {
                pr_err!("{}\n", format_args!("{refusal}"));
                EINVAL
            })
    }

    fn show(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        self.bytes()
            .try_for_each(|byte| out.write_char(byte.into()))
    }
}
