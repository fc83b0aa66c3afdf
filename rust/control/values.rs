// SPDX-License-Identifier: GPL-2.0

//! Counters and settings.

use super::Control;
use crate::{
    bindings as c,
    os::genetlink::{Dump, Message, Request},
    settings::{self, Setting},
    stats::{self, Kind},
};
use kernel::prelude::*;

/// The one setting that each namespace has for itself.
static ECHO: Setting = Setting::new("ECHO", "Whether this namespace answers ferry ping", 0, 0, 1);

fn describe(message: &mut Message, name: &str, help: &str, value: u64) -> Result {
    message.put_text(
        c::FERRY_A_VALUE_NAME,
        name.bytes().map(|it| it.to_ascii_lowercase()),
    )?;
    message.put_text(c::FERRY_A_VALUE_HELP, help.bytes())?;
    message.put(c::FERRY_A_VALUE_VALUE, &value)
}

fn all_settings() -> impl Iterator<Item = &'static Setting> {
    Iterator::chain(settings::ALL.iter().copied(), [&ECHO])
}

impl Control {
    pub(crate) fn list_stats(&self, dump: &mut Dump<'_>) -> Result {
        dump.list(stats::ALL, |message, stat| {
            describe(message, stat.name, stat.help, stat.counter.sum())?;
            message.put_flag(c::FERRY_A_VALUE_GAUGE, stat.kind == Kind::Level)
        })
    }

    pub(crate) fn list_settings(&self, dump: &mut Dump<'_>) -> Result {
        let echo = self.has_echo(dump.request.net.id()).into();
        dump.list(all_settings(), |message, setting| {
            let value = if setting.name == ECHO.name {
                echo
            } else {
                setting.get()
            };
            describe(message, setting.name, setting.help, value.into())?;
            message.put(c::FERRY_A_VALUE_MINIMUM, &setting.minimum)?;
            message.put(c::FERRY_A_VALUE_MAXIMUM, &setting.maximum)?;
            message.put(c::FERRY_A_VALUE_INITIAL, &setting.initial)
        })
    }

    pub(crate) fn change_setting(&self, request: &Request<'_>) -> Result {
        let (name, value) = request
            .text(c::FERRY_A_VALUE_NAME)
            .zip(request.attributes.uint(c::FERRY_A_VALUE_VALUE as u16))
            .ok_or_else(|| request.refuse(EINVAL, c"give a name and a value"))?;
        let setting = all_settings()
            .find(|setting| name.eq_ignore_ascii_case(setting.name.as_bytes()))
            .ok_or_else(|| request.refuse(ENOENT, c"there is no such setting"))?;
        let value = setting
            .check(value)
            .map_err(|error| request.refuse(error, c"the value is beyond the setting's limits"))?;
        if setting.name == ECHO.name {
            return self.set_echo(request, value != 0);
        }
        setting.set(value);
        self.paths.reconfigure();
        Ok(())
    }
}
