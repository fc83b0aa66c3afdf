// SPDX-License-Identifier: GPL-2.0

//! `ferryd.toml`.

mod settings;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use ferry_netlink::{port::partition, text::number};
use log::LevelFilter;
use serde::{de, Deserialize, Deserializer};
use toml::{
    de::{DeTable, DeValue, ValueDeserializer},
    Spanned,
};

pub use self::settings::{Settings, WantedSetting};
use crate::{
    access::{self, Rule},
    formats::{Input, Place, Problems, SETTINGS_BYTES_MAX},
    provider,
    steering::{Assignment, Scope},
};

/// The keys that every `[[provider]]` has. The others belong to its type.
const ASSIGNMENT_KEYS: [&str; 5] = ["type", "device", "port", "pkey", "lifetime-s"];

#[derive(Default)]
pub struct Config {
    pub log_level: Option<LevelFilter>,
    pub serve_librdmacm: Option<bool>,
    pub ibacm_dir: Option<PathBuf>,
    pub total_rate: Option<u32>,
    pub settings: Settings,
    pub rules: Vec<Rule>,
    pub providers: Vec<Assignment>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Top {
    log_level: Option<Spanned<String>>,
    serve_librdmacm: Option<bool>,
    ibacm_dir: Option<PathBuf>,
    total_rate: Option<u32>,
    #[serde(default)]
    settings: settings::Table,
    #[serde(default)]
    access: Vec<Spanned<access::RuleText>>,
    /// Taken out beforehand, and named here for the message about unknown keys.
    #[serde(default, rename = "provider")]
    _providers: de::IgnoredAny,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct AssignmentText {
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
        value
            .map(Self)
            .ok_or_else(|| de::Error::custom("expected a whole number"))
    }
}

/// The file, for turning offsets into lines.
struct Source<'a> {
    file: &'a Path,
    /// The offset of each newline.
    newlines: Vec<usize>,
}

impl<'a> Source<'a> {
    fn new(file: &'a Path, text: &str) -> Self {
        let newlines = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self { file, newlines }
    }

    fn place(&self, span: Range<usize>) -> Place {
        Place::line(
            self.file,
            self.newlines.partition_point(|&end| end < span.start) as u64 + 1,
        )
    }

    fn problem(&self, error: &toml::de::Error, otherwise: Range<usize>) -> Problems {
        self.place(error.span().unwrap_or(otherwise))
            .problem(error.message())
    }
}

impl Config {
    /// Parses the file, and opens none of those that it names.
    pub fn read(input: Input) -> Result<Self, Problems> {
        let file = input.name().to_owned();
        let text = input.text(SETTINGS_BYTES_MAX)?;
        let source = Source::new(&file, &text);
        let problem = |error| source.problem(&error, 0..0);

        let mut root = DeTable::parse(&text).map_err(problem)?;
        let providers = root.get_mut().remove("provider");
        let top = Top::deserialize(toml::Deserializer::from(root)).map_err(problem)?;

        let mut problems = Problems::default();
        let log_level = top.log_level.and_then(|level| {
            let unknown = "the log level is error, warn, info or debug";
            let parsed = level.get_ref().parse();
            problems.absorb(parsed.map_err(|_| source.place(level.span()).problem(unknown)))
        });
        let mut rules = Vec::new();
        for rule in top.access {
            let place = source.place(rule.span());
            let rule = Rule::new(rule.into_inner()).map_err(|cause| place.problem(cause));
            rules.extend(problems.absorb(rule));
        }
        let settings = problems
            .absorb(Settings::new(top.settings, &source))
            .unwrap_or_default();
        let providers = match providers.map(|list| (list.span(), list.into_inner())) {
            None => Vec::new(),
            Some((_, DeValue::Array(list))) => list
                .into_iter()
                .filter_map(|it| problems.absorb(assignment(it, &source)))
                .collect(),
            Some((span, _)) => return Err(source.place(span).problem("write [[provider]]")),
        };
        problems.into_result()?;

        let directory = file.parent().unwrap_or(Path::new(""));
        Ok(Self {
            log_level,
            serve_librdmacm: top.serve_librdmacm,
            ibacm_dir: top.ibacm_dir.map(|path| directory.join(path)),
            total_rate: top.total_rate,
            settings,
            rules,
            providers,
        })
    }
}

fn assignment(entry: Spanned<DeValue>, source: &Source) -> Result<Assignment, Problems> {
    let span = entry.span();
    let place = source.place(span.clone());
    let DeValue::Table(mut options) = entry.into_inner() else {
        return Err(place.problem("write [[provider]]"));
    };
    let common = ASSIGNMENT_KEYS
        .iter()
        .filter_map(|&key| options.remove_entry(key))
        .collect();
    let reader = |table| ValueDeserializer::from(Spanned::new(span.clone(), DeValue::Table(table)));
    let problem = |error| source.problem(&error, span.clone());

    let text = AssignmentText::deserialize(reader(common)).map_err(problem)?;
    let pkey = text.pkey.map(|pkey| {
        let valid = u16::try_from(pkey.get_ref().0)
            .ok()
            .filter(|&pkey| partition(pkey) != 0);
        let range = "a P_Key is from 0x0001 to 0xffff, but not 0x8000";
        valid.ok_or_else(|| source.place(pkey.span()).problem(range))
    });
    let scope = Scope {
        device: text.device,
        port: text.port.map(|port| port.get().into()),
        pkey: pkey.transpose()?,
    };

    let name = text.r#type.get_ref();
    let Some(kind) = provider::KINDS
        .iter()
        .find(|kind| kind.name.eq_ignore_ascii_case(name))
    else {
        let known: Vec<_> = provider::KINDS.iter().map(|kind| kind.name).collect();
        let cause = format!(
            "there is no provider type '{name}': there are {}",
            known.join(", ")
        );
        return Err(source.place(text.r#type.span()).problem(cause));
    };
    let mut assignment =
        Assignment::new(kind.name, (kind.parse)(reader(options)).map_err(problem)?);
    assignment.scope = scope;
    assignment.lifetime = text
        .lifetime_s
        .map(|seconds| Duration::from_secs(seconds.get().into()));
    assignment.place = place;
    Ok(assignment)
}
