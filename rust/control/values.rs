// SPDX-License-Identifier: GPL-2.0

//! Counters and settings.

use super::Control;
use crate::{
    bindings as c,
    os::{
        counter::Counter,
        genetlink::{Dump, Message, Request},
        net::Net,
        parameter,
    },
    settings::{self, Setting, ECHO, PORT},
    stats::{self, Histogram, Kind},
};
use kernel::prelude::*;

fn describe(message: &mut Message, name: &str, help: &str, value: u64) -> Result {
    message.put_text(
        c::FERRY_A_VALUE_NAME,
        name.bytes().map(|it| it.to_ascii_lowercase()),
    )?;
    message.put_text(c::FERRY_A_VALUE_HELP, help.bytes())?;
    message.put(c::FERRY_A_VALUE_VALUE, &value)
}

impl Control {
    /// Reads counters as `net` sees them. A namespace that has never been served has only zeros.
    fn reader(&self, net: &Net) -> impl Fn(Counter) -> u64 + use<> {
        let account = self.paths.known_account(net.id());
        move |counter| account.as_ref().map_or(0, |it| it.read(counter))
    }

    pub(crate) fn list_stats(&self, dump: &mut Dump<'_>) -> Result {
        let read = self.reader(&dump.request.net);
        dump.list(stats::ALL, |message, stat| {
            // That one is a fact about the module, and no count.
            let value = if stat.counter == stats::STOCK_RESPONDER {
                stat.counter.sum(None)
            } else {
                read(stat.counter)
            };
            describe(message, stat.name, stat.help, value)?;
            message.put_flag(c::FERRY_A_VALUE_GAUGE, stat.kind == Kind::Level)
        })
    }

    pub(crate) fn list_histograms(&self, dump: &mut Dump<'_>) -> Result {
        let read = self.reader(&dump.request.net);
        dump.list(stats::HISTOGRAMS, |message, histogram| {
            describe(message, histogram.name, histogram.help, read(histogram.sum))?;
            Histogram::bounds_ns()
                .try_for_each(|bound| message.put(c::FERRY_A_VALUE_BOUND_NS, &bound))?;
            let mut buckets = histogram.buckets();
            buckets.try_for_each(|bucket| message.put(c::FERRY_A_VALUE_BUCKET, &read(bucket)))
        })
    }

    pub(crate) fn list_settings(&self, dump: &mut Dump<'_>) -> Result {
        let echo = self.diag.has_echo(dump.request.net.id()).into();
        dump.list(settings::ALL, |message, setting| {
            let value = if setting.index == ECHO.index {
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
        let setting = Setting::find(name)
            .ok_or_else(|| request.refuse(ENOENT, c"there is no such setting"))?;
        let value = setting
            .check(value)
            .ok_or_else(|| request.refuse(ERANGE, c"the value is beyond the setting's limits"))?;

        let lock = parameter::Lock::take();
        if setting.index == ECHO.index {
            self.diag
                .set_echo(&request.net, value != 0)
                .map_err(|error| match error == EADDRINUSE {
                    true => request.refuse(error, c"something else listens on the port number"),
                    false => error,
                })?;
            // Each namespace has its own, and the parameter shows the initial one's.
            if !request.net.is_initial() {
                return Ok(());
            }
        }
        let before = setting.get();
        setting
            .set(value, &lock)
            .map_err(|contradiction| request.refuse(EINVAL, contradiction.pair.rule))?;
        if let Some(Err(error)) =
            (*setting == PORT).then(|| self.messages.on_port_setting_changed())
        {
            // Any node that has moved goes back, to a number that was free a moment ago.
            let _ = setting.set(before, &lock);
            let _ = self.messages.on_port_setting_changed();
            return Err(request.refuse(error, c"the nodes cannot listen on that port number"));
        }
        self.paths.apply_settings();
        Ok(())
    }

    /// Follows the parameter `echo`. The other settings are read where they are needed.
    ///
    /// A port number that is taken must not cost the machine its path service.
    pub(crate) fn start_echo_if_asked(&self) {
        if let Err(error) = self.diag.set_echo(&Net::initial(), ECHO.get() != 0) {
            let port = PORT.get();
            pr_err!("echo stays off, as it cannot listen on port {port}: {error:?}\n");
            // No rule ties it to another setting.
            let _ = ECHO.set(0, &parameter::Lock::take());
        }
    }
}
