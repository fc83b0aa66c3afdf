// SPDX-License-Identifier: GPL-2.0

//! The `[settings]` table, checked against the list of settings that the module is built from.

use std::collections::BTreeMap;

use ferry_netlink::settings::{switch, Setting, Values};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::LineIndex;
use crate::formats::{FilePosition, Input, Problems, SETTINGS_BYTES_MAX};

pub(super) type SettingsTable = BTreeMap<String, Spanned<Value>>;

/// One line of `[settings]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedSetting {
    pub setting: &'static Setting,
    pub value: u32,
    pub position: FilePosition,
}

/// The module's settings as `ferryd.toml` gives them. Each `Setup` owns one instance.
#[derive(Debug, Default)]
pub struct Settings {
    /// The lines to apply. They contradict neither each other nor the other settings' defaults.
    pub wanted: Vec<WantedSetting>,
    /// The settings whose lines are ignored because their values are obsolete.
    pub left_out: Vec<&'static Setting>,
    /// Why lines are left out or lowered. Existing files have such lines, and a node must not lose
    /// its resolver over them when it is upgraded, so they do not make the whole file wrong.
    pub refusals: Problems,
}

impl Settings {
    /// Reads only `[settings]` from a whole `ferryd.toml`. It looks up no user and opens no other
    /// file, so it works early in a boot. A wrong line goes to `refusals`, and the other lines
    /// still apply.
    pub fn read(input: Input) -> Result<Self, Problems> {
        #[derive(Deserialize)]
        struct Top {
            #[serde(default)]
            settings: SettingsTable,
        }

        let file = input.name().to_owned();
        let text = input.text(SETTINGS_BYTES_MAX)?;
        let line_index = LineIndex::new(&file, &text);
        let top: Top = toml::from_str(&text).map_err(|error| line_index.problem(&error, 0..0))?;
        let (mut settings, problems) = Self::gather(top.settings, &line_index);
        settings.refusals.0.extend(problems.0);
        Ok(settings)
    }

    /// Unlike [`Self::read`], this fails if any line is wrong.
    pub(super) fn new(table: SettingsTable, line_index: &LineIndex) -> Result<Self, Problems> {
        let (settings, problems) = Self::gather(table, line_index);
        problems.into_result().map(|()| settings)
    }

    /// Adds a line, unless the file has one for that setting.
    pub fn suggest(&mut self, name: &str, value: &str, position: FilePosition) {
        self.add(name, &value.into(), position).ok();
    }

    fn gather(table: SettingsTable, line_index: &LineIndex) -> (Self, Problems) {
        let mut lines: Vec<_> = table.into_iter().collect();
        lines.sort_by_key(|(_, value)| value.span().start);
        let (mut settings, mut problems) = (Self::default(), Problems::default());
        for (name, value) in lines {
            let position = line_index.position(value.span());
            problems.record(settings.add(&name, value.get_ref(), position));
        }
        settings.lower_contradictions();
        (settings, problems)
    }

    fn add(&mut self, name: &str, value: &Value, position: FilePosition) -> Result<(), Problems> {
        let unknown = || format!("there is no setting {name} ('ferry get' lists them)");
        let setting = Setting::find(name.as_bytes()).ok_or_else(|| position.problem(unknown()))?;
        let name = setting.name;
        if let Some(other) = self.wanted.iter().find(|other| other.setting == setting) {
            return Err(position.problem(format!("{name} is also set at {}", other.position)));
        }
        let text = match value {
            Value::Integer(number) => number.to_string(),
            Value::Boolean(is_on) => is_on.to_string(),
            Value::String(text) => text.clone(),
            _ => return Err(position.problem(format!("{name} takes a whole number or a word"))),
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
                position,
            }),
            Err(refusal) if refusal.is_obsolete() => {
                let refusal = position.problem(format!("{name} is not applied: {refusal}"));
                self.refusals.0.extend(refusal.0);
                self.left_out.push(setting);
            }
            Err(refusal) => return Err(position.problem(refusal)),
        }
        Ok(())
    }

    /// Some settings form pairs, in which `low` must not exceed `high`. Lowers each `low` that
    /// does. That keeps the file's effect, since `high` caps what `low` does anyway.
    fn lower_contradictions(&mut self) {
        loop {
            let values = Values::new(|setting| {
                let wanted = self.wanted.iter().find(|line| line.setting == setting);
                wanted.map_or(setting.initial, |line| line.value)
            });
            let Err(contradiction) = values.check() else {
                return;
            };
            let (low, most) = (contradiction.pair.low, contradiction.high);
            let line = self.wanted.iter_mut().find(|line| line.setting == low);
            let line = line.expect("no default is above the least value of its pair");
            line.value = most;
            let cause = format!("{} is lowered to {most}: {contradiction}", low.name);
            self.refusals.0.extend(line.position.problem(cause).0);
        }
    }
}
