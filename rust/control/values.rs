// SPDX-License-Identifier: GPL-2.0

//! The commands that list counters, histograms and settings, and that change a setting.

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
    stats::{self, Histogram, StatKind},
};
use kernel::prelude::*;

/// Puts the attributes that counters, histograms and settings have in common.
fn put_value(message: &mut Message, name: &str, help: &str, value: u64) -> Result {
    let name = name.bytes().map(|byte| byte.to_ascii_lowercase());
    message.put_text(c::FERRY_A_VALUE_NAME, name)?;
    message.put_text(c::FERRY_A_VALUE_HELP, help.bytes())?;
    message.put(c::FERRY_A_VALUE_VALUE, &value)
}

impl Control {
    /// Returns a function that reads a counter as `net` sees it. A namespace that has no account
    /// yet sees only zeros.
    fn counter_reader(&self, net: &Net) -> impl Fn(Counter) -> u64 + use<> {
        let account = self.paths.known_account(net.id());
        move |counter| account.as_ref().map_or(0, |account| account.read(counter))
    }

    pub(crate) fn list_stats(&self, dump: &mut Dump<'_>) -> Result {
        let read = self.counter_reader(&dump.request.net);
        dump.list(stats::ALL, |message, stat| {
            // This gauge describes the whole module, so every namespace sees the same value.
            let value = if stat.counter == stats::STOCK_RESPONDER {
                stat.counter.sum(None)
            } else {
                read(stat.counter)
            };
            put_value(message, stat.name, stat.help, value)?;
            message.put_flag(c::FERRY_A_VALUE_GAUGE, stat.kind == StatKind::Level)
        })
    }

    pub(crate) fn list_histograms(&self, dump: &mut Dump<'_>) -> Result {
        let read = self.counter_reader(&dump.request.net);
        dump.list(stats::HISTOGRAMS, |message, histogram| {
            put_value(message, histogram.name, histogram.help, read(histogram.sum))?;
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
            put_value(message, setting.name, setting.help, value.into())?;
            message.put(c::FERRY_A_VALUE_MINIMUM, &setting.minimum)?;
            message.put(c::FERRY_A_VALUE_MAXIMUM, &setting.maximum)?;
            message.put(c::FERRY_A_VALUE_INITIAL, &setting.initial)
        })
    }

    pub(crate) fn change_setting(&self, request: &Request<'_>) -> Result {
        let name = request.text(c::FERRY_A_VALUE_NAME);
        let (Some(name), Some(value)) = (name, request.uint(c::FERRY_A_VALUE_VALUE)) else {
            return Err(request.refuse(EINVAL, c"give a name and a value"));
        };
        let setting = Setting::find(name)
            .ok_or_else(|| request.refuse(ENOENT, c"there is no such setting"))?;
        let value = setting
            .check(value)
            .ok_or_else(|| request.refuse(ERANGE, c"the value is beyond the setting's limits"))?;

        let lock = parameter::Lock::take();
        if setting.index == ECHO.index {
            let in_use = [(EADDRINUSE, c"something else listens on the port number")];
            let result = self.diag.set_echo(&request.net, value != 0);
            result.map_err(|error| request.explain(error, &in_use))?;
            // Each namespace has its own `echo`. The module parameter is the initial namespace's.
            if !request.net.is_initial() {
                return Ok(());
            }
        }
        let before = setting.get();
        setting
            .set(value, &lock)
            .map_err(|contradiction| request.refuse(EINVAL, contradiction.pair.rule))?;
        if *setting == PORT {
            if let Err(error) = self.messages.on_port_setting_changed() {
                // Move the nodes back to the old number, which was free a moment ago.
                let _ = setting.set(before, &lock);
                let _ = self.messages.on_port_setting_changed();
                return Err(request.refuse(error, c"the nodes cannot listen on that port number"));
            }
        }
        self.paths.apply_settings();
        Ok(())
    }

    /// Starts the initial namespace's echo server if the module was loaded with `echo` on.
    ///
    /// A failure is only logged, so that a port number in use does not keep the path service from
    /// loading.
    pub(crate) fn start_echo_if_asked(&self) {
        if let Err(error) = self.diag.set_echo(&Net::initial(), ECHO.get() != 0) {
            let port = PORT.get();
            pr_err!("echo stays off, as it cannot listen on port {port}: {error:?}\n");
            // This cannot fail, because no rule ties `echo` to another setting.
            let _ = ECHO.set(0, &parameter::Lock::take());
        }
    }
}
