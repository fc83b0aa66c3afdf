// SPDX-License-Identifier: GPL-2.0

//! The `[collector]` table of `ferryd.toml`.

use std::{
    num::{NonZeroU32, NonZeroU8},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferry_netlink::{text::number, Port};
use serde::{de, Deserialize, Deserializer};

use crate::{
    formats::{FilePosition, Input, Problems, SETTINGS_BYTES_MAX},
    snapshot::{
        files::{check_fabric_name, DEFAULT_FABRIC},
        mirrors::{Mirror, TlsFiles},
        Axis, Coverage, Qos, SigningKey, PROFILES_MAX,
    },
};

const DIRECTORY: &str = "/var/lib/ferryd/snapshots";
/// The key that OpenSM has unless its admin has set `sa_key`.
const OPENSM_SA_KEY: u64 = 1;
const RATE: u32 = 100_000;
const RECHECK_S: u32 = 3600;
const SAMPLES: u32 = 10;
const TAKEOVER_S: u32 = 15;

/// OpenSM's routing engines, each with whether a path depends on its source only through the
/// source's switch and link. The other two choose the SL by the source's LID.
const ENGINES: [(&str, bool); 11] = [
    ("minhop", true),
    ("updn", true),
    ("dnup", true),
    ("ftree", true),
    ("dor", true),
    ("sssp", true),
    ("file", true),
    ("lash", true),
    ("torus-2QoS", true),
    ("dfsssp", false),
    ("nue", false),
];

/// A number, or two as in OpenSM's QoS policy: `7`, `"0x10"` or `"0x10-0x1f"`.
#[derive(Clone, PartialEq)]
struct Range(RangeInclusive<u64>);

impl<'de> Deserialize<'de> for Range {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(deserializer)? {
            toml::Value::Integer(value) => value.to_string(),
            toml::Value::String(text) => text,
            _ => String::new(),
        };
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (number(first.trim()), number(last.trim())) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(de::Error::custom(
                "expected a number, or a range such as \"0x10-0x1f\"",
            )),
        }
    }
}

/// `[collector.qos]`: all that the SA's QoS policy tells queries apart by, besides P_Keys.
#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct QosText {
    port_groups: Vec<Vec<Range>>,
    service_ids: Vec<Range>,
    qos_classes: Vec<Range>,
    traffic_classes: Vec<Range>,
}

/// The table as it is written.
#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct CollectorText {
    key: PathBuf,
    directory: Option<PathBuf>,
    fabric: Option<String>,
    device: Option<String>,
    port: Option<NonZeroU8>,
    sa_key_file: Option<PathBuf>,
    routing: Option<String>,
    qos: Option<QosText>,
    rate: Option<NonZeroU32>,
    recheck_s: Option<NonZeroU32>,
    samples: Option<NonZeroU32>,
    #[serde(default)]
    standby_for: Vec<String>,
    takeover_s: Option<NonZeroU32>,
    ca_file: Option<PathBuf>,
    client_certificate: Option<PathBuf>,
}

/// What the admin has said of the SM, and the SA cannot show.
#[derive(Clone, Default)]
pub struct Declarations {
    pub routing_allows_sharing: bool,
    pub qos: Option<QosDeclaration>,
}

#[derive(Clone)]
pub struct QosDeclaration {
    pub axes: [Axis; 3],
    /// The GUIDs of each group.
    pub port_groups: Vec<Vec<RangeInclusive<u64>>>,
}

/// The table, with its defaults filled in and its files read.
pub struct CollectorSetup {
    text: CollectorText,
    pub key: Arc<SigningKey>,
    pub directory: PathBuf,
    pub fabric: String,
    pub sa_key: u64,
    pub declarations: Declarations,
    /// Records a second.
    pub rate: u32,
    pub recheck: Duration,
    /// Samples a second.
    pub samples: u32,
    pub standby_for: Vec<Mirror>,
    pub takeover: Duration,
}

impl PartialEq for CollectorSetup {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, self.sa_key, self.key.public())
            == (&other.text, other.sa_key, other.key.public())
    }
}

fn allows_sharing(engine: &str) -> Result<bool, String> {
    let found = ENGINES
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(engine.trim()));
    found.map(|&(_, allows)| allows).ok_or_else(|| {
        let known = ENGINES.map(|(name, _)| name).join(", ");
        format!("routing is one of {known}; for another engine, leave routing out")
    })
}

impl QosText {
    fn declaration(&self) -> Result<QosDeclaration, String> {
        let ranges = |list: &[Range]| Vec::from_iter(list.iter().map(|range| range.0.clone()));
        let too_many = || format!("the ranges of hints make more than {PROFILES_MAX} combinations");
        let axis = |name: &str, list: &[Range], most: u64| match () {
            () if list.iter().any(|range| *range.0.end() > most) => {
                Err(format!("{name} go up to {most}"))
            }
            // Each range makes at least one more profile, unless it repeats another.
            () if list.len() > 4 * PROFILES_MAX => Err(too_many()),
            () => Axis::new(&ranges(list)).ok_or_else(too_many),
        };
        let axes = [
            axis("service-ids", &self.service_ids, u64::MAX)?,
            axis("qos-classes", &self.qos_classes, 0xfff)?,
            axis("traffic-classes", &self.traffic_classes, 0xff)?,
        ];
        let coverage = Coverage {
            qos: Qos::Declared(axes.clone()),
            ..Coverage::default()
        };
        if coverage.profile_count() > PROFILES_MAX {
            return Err(too_many());
        }
        Ok(QosDeclaration {
            axes,
            port_groups: self.port_groups.iter().map(|group| ranges(group)).collect(),
        })
    }
}

/// No message quotes the file, whose content is a secret.
fn read_sa_key(file: &Path) -> Result<u64, Problems> {
    let mut key = None;
    Input::open(file)?.lines(SETTINGS_BYTES_MAX, |_, line| {
        match key.replace(number(line)?) {
            None => Ok(()),
            Some(_) => Err("the file has more than one key".into()),
        }
    })?;
    key.ok_or_else(|| FilePosition::file(file).problem("it has no key"))
}

impl CollectorSetup {
    pub fn load(text: CollectorText, position: &FilePosition) -> Result<Self, Problems> {
        let locate = |path: &Path| position.file.parent().unwrap_or(Path::new("")).join(path);
        let locate_some = |path: &Option<PathBuf>| path.as_deref().map(locate);
        let seconds = |value: Option<NonZeroU32>, default| {
            Duration::from_secs(value.map_or(default, u32::from).into())
        };
        let fabric = text.fabric.clone().unwrap_or(DEFAULT_FABRIC.into());
        check_fabric_name(&fabric).map_err(|cause| position.problem(cause))?;
        let sharing = text.routing.as_deref().map_or(Ok(false), allows_sharing);
        let qos = text.qos.as_ref().map(QosText::declaration).transpose();
        let tls = TlsFiles {
            authorities: locate_some(&text.ca_file),
            client: locate_some(&text.client_certificate),
        };
        Ok(Self {
            declarations: Declarations {
                routing_allows_sharing: sharing.map_err(|cause| position.problem(cause))?,
                qos: qos.map_err(|cause| position.problem(cause))?,
            },
            key: Arc::new(SigningKey::read(&locate(&text.key))?),
            directory: locate_some(&text.directory).unwrap_or(DIRECTORY.into()),
            fabric,
            sa_key: locate_some(&text.sa_key_file)
                .map_or(Ok(OPENSM_SA_KEY), |file| read_sa_key(&file))?,
            rate: text.rate.map_or(RATE, u32::from),
            recheck: seconds(text.recheck_s, RECHECK_S),
            samples: text.samples.map_or(SAMPLES, u32::from),
            standby_for: Mirror::parse_all(&text.standby_for, &tls, position, locate)?,
            takeover: seconds(text.takeover_s, TAKEOVER_S),
            text,
        })
    }

    /// Whether the collector may ask through this port.
    pub fn may_use(&self, port: &Port) -> bool {
        let number = self.text.port.map(|number| number.get().into());
        port.is_infiniband() && port.matches(self.text.device.as_deref(), number)
    }
}
