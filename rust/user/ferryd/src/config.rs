// SPDX-License-Identifier: GPL-2.0

//! The parser of `ferryd.toml`.

mod settings;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use ferry_netlink::{partition, text::number};
use log::LevelFilter;
use serde::{de, Deserialize, Deserializer};
use toml::{
    de::{DeTable, DeValue, ValueDeserializer},
    Spanned,
};

pub use self::settings::{Settings, WantedSetting};
use crate::{
    access::{self, Rule},
    collector::config::CollectorText,
    dispatch::{ConfiguredProvider, Scope},
    formats::{FilePosition, Input, Problems, SETTINGS_BYTES_MAX},
    provider,
};

/// The keys that every `[[provider]]` table may have. Its other keys belong to its type.
const COMMON_KEYS: [&str; 5] = ["type", "device", "port", "pkey", "lifetime-s"];

/// The contents of `ferryd.toml`. `Setup::load` merges them with the other sources.
#[derive(Default)]
pub struct Config {
    pub log_level: Option<LevelFilter>,
    pub serve_librdmacm: Option<bool>,
    pub ibacm_dir: Option<PathBuf>,
    pub total_rate: Option<u32>,
    pub settings: Settings,
    pub rules: Vec<Rule>,
    pub providers: Vec<ConfiguredProvider>,
    pub(crate) collectors: Vec<(CollectorText, FilePosition)>,
}

/// The top level of the file, as serde reads it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Top {
    log_level: Option<Spanned<String>>,
    serve_librdmacm: Option<bool>,
    ibacm_dir: Option<PathBuf>,
    total_rate: Option<u32>,
    #[serde(default)]
    settings: settings::SettingsTable,
    #[serde(default)]
    access: Vec<Spanned<access::RuleText>>,
    /// [`Config::read`] removes the providers and the collectors before serde runs. The fields are
    /// here so that the message about an unknown key lists them among the known keys.
    #[serde(default, rename = "provider")]
    _providers: de::IgnoredAny,
    #[serde(default, rename = "collector")]
    _collectors: de::IgnoredAny,
}

/// The [`COMMON_KEYS`] of a `[[provider]]` table.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct CommonKeys {
    r#type: Spanned<String>,
    device: Option<String>,
    port: Option<std::num::NonZeroU8>,
    pkey: Option<Spanned<Number>>,
    lifetime_s: Option<std::num::NonZeroU32>,
}

/// A number, bare or in quotes: `7` or `"0x8001"`.
struct Number(u64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = match toml::Value::deserialize(deserializer)? {
            toml::Value::Integer(value) => value.try_into().ok(),
            toml::Value::String(text) => number(&text).ok(),
            _ => None,
        };
        let wrong = || de::Error::custom("expected a whole number");
        value.map(Self).ok_or_else(wrong)
    }
}

/// Turns the byte offsets that the TOML parser reports into lines of the file.
struct LineIndex<'a> {
    file: &'a Path,
    /// The offset of each newline.
    newlines: Vec<usize>,
}

impl<'a> LineIndex<'a> {
    fn new(file: &'a Path, text: &str) -> Self {
        let newlines = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self { file, newlines }
    }

    fn position(&self, span: Range<usize>) -> FilePosition {
        let lines_before = self.newlines.partition_point(|&end| end < span.start);
        FilePosition::line(self.file, lines_before as u64 + 1)
    }

    /// `otherwise` is the span to report if the error has none.
    fn problem(&self, error: &toml::de::Error, otherwise: Range<usize>) -> Problems {
        self.position(error.span().unwrap_or(otherwise))
            .problem(error.message())
    }
}

impl Config {
    /// Parses the file, and opens none of those that it names.
    pub fn read(input: Input) -> Result<Self, Problems> {
        let file = input.name().to_owned();
        let text = input.text(SETTINGS_BYTES_MAX)?;
        let line_index = LineIndex::new(&file, &text);
        let problem = |error| line_index.problem(&error, 0..0);

        let mut root = DeTable::parse(&text).map_err(problem)?;
        let providers = root.get_mut().remove("provider");
        let collectors = root.get_mut().remove("collector");
        let top = Top::deserialize(toml::Deserializer::from(root)).map_err(problem)?;

        let mut problems = Problems::default();
        let log_level = top.log_level.and_then(|level| {
            let unknown = "the log level is error, warn, info or debug";
            let parsed = level.get_ref().parse();
            problems.record(parsed.map_err(|_| line_index.position(level.span()).problem(unknown)))
        });
        let mut rules = Vec::new();
        for rule in top.access {
            let position = line_index.position(rule.span());
            let rule = Rule::new(rule.into_inner()).map_err(|cause| position.problem(cause));
            rules.extend(problems.record(rule));
        }
        let settings = problems.record(Settings::new(top.settings, &line_index));
        let providers = match providers.map(|list| (list.span(), list.into_inner())) {
            None => Vec::new(),
            Some((_, DeValue::Array(list))) => list
                .into_iter()
                .filter_map(|table| problems.record(parse_provider(table, &line_index)))
                .collect(),
            Some((span, _)) => return Err(line_index.position(span).problem("write [[provider]]")),
        };
        let collectors = match collectors.map(|tables| (tables.span(), tables.into_inner())) {
            None => Vec::new(),
            Some((_, DeValue::Array(list))) => list.into_iter().collect(),
            Some((span, table)) => vec![Spanned::new(span, table)],
        };
        let parse_collector = |table: Spanned<DeValue>| {
            let span = table.span();
            let text = CollectorText::deserialize(ValueDeserializer::from(table));
            let text =
                problems.record(text.map_err(|error| line_index.problem(&error, span.clone())));
            Some((text?, line_index.position(span)))
        };
        let collectors = collectors.into_iter().filter_map(parse_collector).collect();
        problems.into_result()?;

        let directory = file.parent().unwrap_or(Path::new(""));
        Ok(Self {
            log_level,
            serve_librdmacm: top.serve_librdmacm,
            ibacm_dir: top.ibacm_dir.map(|path| directory.join(path)),
            total_rate: top.total_rate,
            settings: settings.unwrap_or_default(),
            rules,
            providers,
            collectors,
        })
    }
}

/// Parses one `[[provider]]` table. The provider is not loaded yet.
fn parse_provider(
    entry: Spanned<DeValue>,
    line_index: &LineIndex,
) -> Result<ConfiguredProvider, Problems> {
    let span = entry.span();
    let position = line_index.position(span.clone());
    let DeValue::Table(mut options) = entry.into_inner() else {
        return Err(position.problem("write [[provider]]"));
    };
    let common = COMMON_KEYS.map(|key| options.remove_entry(key));
    let common = common.into_iter().flatten().collect();
    let reader = |table| ValueDeserializer::from(Spanned::new(span.clone(), DeValue::Table(table)));
    let problem = |error| line_index.problem(&error, span.clone());

    let text = CommonKeys::deserialize(reader(common)).map_err(problem)?;
    let pkey = text.pkey.map(|pkey| {
        let number = u16::try_from(pkey.get_ref().0).ok();
        let valid = number.filter(|&pkey| partition(pkey) != 0);
        let range = "a P_Key is from 0x0001 to 0xffff, but not 0x8000";
        valid.ok_or_else(|| line_index.position(pkey.span()).problem(range))
    });
    let scope = Scope {
        device: text.device,
        port: text.port.map(|port| port.get().into()),
        pkey: pkey.transpose()?,
    };

    let name = text.r#type.get_ref();
    let is_named = |kind: &&provider::ProviderKind| kind.name.eq_ignore_ascii_case(name);
    let Some(kind) = provider::KINDS.iter().find(is_named) else {
        let known: Vec<_> = provider::KINDS.iter().map(|kind| kind.name).collect();
        let known = known.join(", ");
        let cause = format!("there is no provider type '{name}': there are {known}");
        return Err(line_index.position(text.r#type.span()).problem(cause));
    };
    let mut configured =
        ConfiguredProvider::new(kind.name, (kind.parse)(reader(options)).map_err(problem)?);
    configured.scope = scope;
    let seconds = text.lifetime_s.map(|seconds| seconds.get().into());
    configured.lifetime = seconds.map(Duration::from_secs);
    configured.position = position;
    Ok(configured)
}
