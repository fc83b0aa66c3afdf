// SPDX-License-Identifier: GPL-2.0

//! The module's counters, histograms and settings, which describe themselves.

use serde::{Deserialize, Serialize};

use crate::{settings, text::number, uapi::*, Attributes, Client, Errno, Error, Result};

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Counter {
    pub name: String,
    pub value: u64,
    pub help: String,
    /// The value is a level, which can fall, and not a total.
    pub gauge: bool,
}

/// A distribution of latencies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Histogram {
    pub name: String,
    pub help: String,
    pub sum_ns: u64,
    /// The upper bound of each bucket but the last.
    pub bounds_ns: Vec<u64>,
    /// The number of samples in each bucket. The counts are not cumulative.
    pub buckets: Vec<u64>,
}

/// A setting as the loaded module reports it. [`settings::Setting`] is its compiled-in definition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingValue {
    pub name: String,
    pub value: u64,
    pub help: String,
    pub minimum: u64,
    pub maximum: u64,
    /// The default.
    pub initial: u64,
}

impl SettingValue {
    /// Finds a setting by its name, in which `-` and `_` are the same.
    pub fn find<'a>(settings: &'a [Self], name: &str) -> Result<&'a Self> {
        let plain = |name: &str| name.replace('_', "-").to_ascii_lowercase();
        let is_named = |setting: &&Self| plain(&setting.name) == plain(name);
        settings.iter().find(is_named).ok_or_else(|| {
            let cause = format!("there is no setting {name} ('ferry get' lists them)");
            Error::new(Errno::ENOENT, cause)
        })
    }

    pub fn is_switch(&self) -> bool {
        (self.minimum, self.maximum) == (0, 1)
    }

    /// Reads a value as an admin types it.
    pub fn parse(&self, text: &str) -> Result<u64> {
        let value = match settings::Setting::find(self.name.as_bytes()) {
            Some(known) => (known.parse(text).map(u64::from)).map_err(|cause| cause.to_string()),
            // The module is newer than this program, and is left to check the limits.
            None => number(text),
        };
        value.map_err(|cause| Error::new(Errno::EINVAL, cause))
    }
}

impl Client {
    pub fn counters(&mut self) -> Result<Vec<Counter>> {
        self.dump(FERRY_CMD_STATS_GET, &Attributes::new(), |counter| {
            Ok(Counter {
                name: counter.require(FERRY_A_VALUE_NAME)?,
                value: counter.require(FERRY_A_VALUE_VALUE)?,
                help: counter.get_or_default(FERRY_A_VALUE_HELP)?,
                gauge: counter.flag(FERRY_A_VALUE_GAUGE),
            })
        })
    }

    pub fn histograms(&mut self) -> Result<Vec<Histogram>> {
        self.dump(FERRY_CMD_HISTOGRAM_GET, &Attributes::new(), |histogram| {
            Ok(Histogram {
                name: histogram.require(FERRY_A_VALUE_NAME)?,
                help: histogram.get_or_default(FERRY_A_VALUE_HELP)?,
                sum_ns: histogram.require(FERRY_A_VALUE_VALUE)?,
                bounds_ns: histogram.all(FERRY_A_VALUE_BOUND_NS)?,
                buckets: histogram.all(FERRY_A_VALUE_BUCKET)?,
            })
        })
    }

    pub fn settings(&mut self) -> Result<Vec<SettingValue>> {
        self.dump(FERRY_CMD_SETTING_GET, &Attributes::new(), |setting| {
            Ok(SettingValue {
                name: setting.require(FERRY_A_VALUE_NAME)?,
                value: setting.require(FERRY_A_VALUE_VALUE)?,
                help: setting.get_or_default(FERRY_A_VALUE_HELP)?,
                minimum: setting.require(FERRY_A_VALUE_MINIMUM)?,
                maximum: setting.require(FERRY_A_VALUE_MAXIMUM)?,
                initial: setting.require(FERRY_A_VALUE_INITIAL)?,
            })
        })
    }

    pub fn set(&mut self, name: &str, value: u64) -> Result<()> {
        let request = Attributes::new()
            .put(FERRY_A_VALUE_NAME, &name.to_owned())
            .put(FERRY_A_VALUE_VALUE, &value);
        self.call(FERRY_CMD_SETTING_SET, &request).map(drop)
    }
}
