// SPDX-License-Identifier: GPL-2.0

//! `[settings]`, checked against the table that the module itself is built from.

use std::collections::BTreeMap;

use ferry_netlink::settings::{switch, Setting, Values};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::Source;
use crate::formats::{Input, Place, Problems, SETTINGS_BYTES_MAX};

pub(super) type Table = BTreeMap<String, Spanned<Value>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedSetting {
    pub setting: &'static Setting,
    pub value: u32,
    pub place: Place,
}

#[derive(Debug, Default)]
pub struct Settings {
    /// They contradict neither each other nor the defaults of the rest.
    pub wanted: Vec<WantedSetting>,
    /// What the lines that are left out of `wanted` would have set.
    pub left_out: Vec<&'static Setting>,
    /// Why lines are left out or lowered. Stored files have such lines, and a node must not lose its
    /// resolver over them when it is upgraded, so they do not make the whole file wrong.
    pub refusals: Problems,
}

impl Settings {
    /// Reads only `[settings]` from a whole `ferryd.toml`. That looks up no user and opens no
    /// other file, so it works early in a boot. A wrong line is a refusal, and the others hold.
    pub fn read(input: Input) -> Result<Self, Problems> {
        #[derive(Deserialize)]
        struct Top {
            #[serde(default)]
            settings: Table,
        }

        let file = input.name().to_owned();
        let text = input.text(SETTINGS_BYTES_MAX)?;
        let source = Source::new(&file, &text);
        let top: Top = toml::from_str(&text).map_err(|error| source.problem(&error, 0..0))?;
        let (mut settings, problems) = Self::gather(top.settings, &source);
        settings.refusals.0.extend(problems.0);
        Ok(settings)
    }

    pub(super) fn new(table: Table, source: &Source) -> Result<Self, Problems> {
        let (settings, problems) = Self::gather(table, source);
        problems.into_result().map(|()| settings)
    }

    fn gather(table: Table, source: &Source) -> (Self, Problems) {
        let mut lines: Vec<_> = table.into_iter().collect();
        lines.sort_by_key(|(_, value)| value.span().start);
        let (mut settings, mut problems) = (Self::default(), Problems::default());
        for (name, value) in lines {
            problems.absorb(settings.add(&name, value.get_ref(), source.place(value.span())));
        }
        settings.lower_contradictions();
        (settings, problems)
    }

    fn add(&mut self, name: &str, value: &Value, place: Place) -> Result<(), Problems> {
        let setting = Setting::find(name.as_bytes()).ok_or_else(|| {
            place.problem(format!(
                "there is no setting {name} ('ferry get' lists them)"
            ))
        })?;
        let name = setting.name;
        if let Some(other) = self.wanted.iter().find(|it| it.setting == setting) {
            return Err(place.problem(format!("{name} is also set at {}", other.place)));
        }
        let text = match value {
            Value::Integer(number) => number.to_string(),
            Value::Boolean(is_on) => is_on.to_string(),
            Value::String(text) => text.clone(),
            _ => return Err(place.problem(format!("{name} takes a whole number or a word"))),
        };
        // In format 1 of the file, `on` and `off` are 1 and 0 for any setting.
        let as_number = |refusal| {
            let number = switch(&text).and_then(|is_on| setting.check(is_on.into()));
            number.ok_or(refusal)
        };
        match setting.parse(&text).or_else(as_number) {
            Ok(value) => self.wanted.push(WantedSetting {
                setting,
                value,
                place,
            }),
            Err(refusal) if refusal.is_obsolete() => self.leave_out(setting, &place, refusal),
            Err(refusal) => return Err(place.problem(refusal)),
        }
        Ok(())
    }

    fn leave_out(&mut self, setting: &'static Setting, place: &Place, cause: impl ToString) {
        let name = setting.name;
        let refusal = place.problem(format!("{name} is not applied: {}", cause.to_string()));
        self.refusals.0.extend(refusal.0);
        self.left_out.push(setting);
    }

    /// The second of a pair caps what the first does, so the lower value keeps the file's effect.
    fn lower_contradictions(&mut self) {
        loop {
            let values = Values::new(|setting| {
                let wanted = self.wanted.iter().find(|it| it.setting == setting);
                wanted.map_or(setting.initial, |it| it.value)
            });
            let Err(contradiction) = values.check() else {
                return;
            };
            let (low, most) = (contradiction.pair.low, contradiction.high);
            let line = self.wanted.iter_mut().find(|it| it.setting == low);
            let line = line.expect("no default is above the least value of its pair");
            line.value = most;
            let cause = format!("{} is lowered to {most}: {contradiction}", low.name);
            self.refusals.0.extend(line.place.problem(cause).0);
        }
    }
}
