// SPDX-License-Identifier: GPL-2.0

//! The service IDs and classes for which a snapshot holds.
//!
//! A QoS policy may choose a path by the query's *hints*: its service ID, QoS class and traffic
//! class. The admin lists the ranges that the policy names. Hints that are in the same ranges
//! make one *profile*, and the collector asks the SA once for each profile.

use std::ops::RangeInclusive;

use ferry_netlink::{Hints, PathRecord};
use serde::{Deserialize, Serialize};

pub const PROFILES_MAX: usize = 64;

/// The values of one hint, in groups that the policy cannot tell apart. Group 0 has the values
/// that are in no range, and also stands for a query without the hint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis(
    /// In order, each value from which on the group is another one.
    Vec<(u64, u8)>,
);

impl Axis {
    /// `None` if the ranges, which may overlap, make more groups than there can be profiles.
    pub fn new(ranges: &[RangeInclusive<u64>]) -> Option<Self> {
        let ends = |range: &RangeInclusive<u64>| [Some(*range.start()), range.end().checked_add(1)];
        let mut bounds = Vec::from_iter(ranges.iter().flat_map(ends).flatten());
        bounds.sort_unstable();
        bounds.dedup();
        let mut groups = vec![vec![false; ranges.len()]];
        let mut steps = Vec::new();
        for bound in bounds {
            let within = Vec::from_iter(ranges.iter().map(|range| range.contains(&bound)));
            let group = groups
                .iter()
                .position(|known| *known == within)
                .unwrap_or(groups.len());
            if group == PROFILES_MAX {
                return None;
            }
            if group == groups.len() {
                groups.push(within);
            }
            steps.push((bound, group as u8));
        }
        Some(Self(steps))
    }

    fn group_count(&self) -> usize {
        self.0
            .iter()
            .map(|&(_, group)| usize::from(group))
            .max()
            .unwrap_or(0)
            + 1
    }

    fn group(&self, value: Option<u64>) -> usize {
        let steps = value.map_or(0, |value| {
            self.0.partition_point(|&(from, _)| from <= value)
        });
        self.0[..steps].last().map_or(0, |&(_, group)| group.into())
    }

    fn example(&self, group: usize) -> Option<u64> {
        let step = self.0.iter().find(|&&(_, own)| usize::from(own) == group);
        step.filter(|_| group != 0).map(|&(from, _)| from)
    }

    /// The values at which a mistake in the ranges would show first.
    pub fn edges(&self) -> impl Iterator<Item = u64> + '_ {
        self.0
            .iter()
            .flat_map(|&(from, _)| [from.saturating_sub(1), from])
    }
}

/// What the SA does with hints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Qos {
    /// The SA has no policy, so every query has profile 0.
    Off,
    /// Nothing is known of the policy, so only queries without hints are covered.
    #[default]
    Unknown,
    /// The axes of the service ID, the QoS class and the traffic class.
    Declared([Axis; 3]),
}

/// The hints that the SA copies from a query into its answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Echoes {
    pub service_id: bool,
    pub qos_class: bool,
    pub traffic_class: bool,
}

impl Echoes {
    /// Learns from the answer to a query in which no hint is 0.
    pub fn of(hints: &Hints, record: &PathRecord) -> Self {
        Self {
            service_id: hints.service_id == Some(record.service_id),
            qos_class: hints.qos_class == Some(record.qos_class),
            traffic_class: hints.traffic_class == Some(record.traffic_class),
        }
    }

    /// Takes out of `record` what the SA has only copied from `hints`.
    pub fn strip(self, hints: &Hints, record: &mut PathRecord) {
        let zeros = Hints {
            pkey: None,
            service_id: hints.service_id.and(Some(0)),
            qos_class: hints.qos_class.and(Some(0)),
            traffic_class: hints.traffic_class.and(Some(0)),
        };
        self.apply(&zeros, record);
    }

    pub(super) fn apply(self, hints: &Hints, record: &mut PathRecord) {
        fn copy<T>(is_echoed: bool, hint: Option<T>, field: &mut T) {
            if let Some(hint) = hint.filter(|_| is_echoed) {
                *field = hint;
            }
        }
        copy(self.service_id, hints.service_id, &mut record.service_id);
        copy(self.qos_class, hints.qos_class, &mut record.qos_class);
        copy(
            self.traffic_class,
            hints.traffic_class,
            &mut record.traffic_class,
        );
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    pub qos: Qos,
    pub echoes: Echoes,
}

impl Coverage {
    pub fn profile_count(&self) -> usize {
        match &self.qos {
            Qos::Declared(axes) => axes.iter().map(Axis::group_count).product(),
            Qos::Off | Qos::Unknown => 1,
        }
    }

    /// The profile of a query; `None` if the snapshot does not hold for such a query.
    pub fn profile(&self, hints: &Hints) -> Option<u8> {
        let values = [
            hints.service_id,
            hints.qos_class.map(u64::from),
            hints.traffic_class.map(u64::from),
        ];
        match &self.qos {
            Qos::Off => Some(0),
            Qos::Unknown => (values == [None; 3]).then_some(0),
            Qos::Declared(axes) => {
                let add =
                    |sum, (axis, value): (&Axis, _)| sum * axis.group_count() + axis.group(value);
                axes.iter().zip(values).fold(0, add).try_into().ok()
            }
        }
    }

    /// The hints with which the collector asks for a profile.
    pub fn example(&self, profile: u8) -> Hints {
        let Qos::Declared([ids, qos_classes, traffic_classes]) = &self.qos else {
            return Hints::default();
        };
        let mut rest = usize::from(profile);
        let [traffic_class, qos_class, service_id] =
            [traffic_classes, qos_classes, ids].map(|axis| {
                let group = rest % axis.group_count();
                rest /= axis.group_count();
                axis.example(group)
            });
        Hints {
            pkey: None,
            service_id,
            qos_class: qos_class.and_then(|class| class.try_into().ok()),
            traffic_class: traffic_class.and_then(|class| class.try_into().ok()),
        }
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let is_sorted = |axis: &Axis| axis.0.is_sorted_by(|a, b| a.0 < b.0);
        self.profile_count() <= PROFILES_MAX
            && match &self.qos {
                Qos::Declared(axes) => axes.iter().all(is_sorted),
                Qos::Off | Qos::Unknown => true,
            }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn two_queries_share_a_profile_exactly_if_no_range_tells_them_apart() {
        for seed in 0..300 {
            let mut rng = Rng::with_seed(seed);
            let mut range = |_| rng.u64(..20)..=rng.u64(10..30);
            let ranges = [2, 1, 1].map(|count| Vec::from_iter((0..count).map(&mut range)));
            let axes = ranges.each_ref().map(|ranges| Axis::new(ranges).unwrap());
            let coverage = Coverage {
                qos: Qos::Declared(axes),
                ..Coverage::default()
            };
            let mut query = || {
                let values = [(); 3].map(|()| rng.bool().then(|| rng.u8(..32)));
                let matches = |(ranges, value): (&Vec<RangeInclusive<u64>>, Option<u8>)| {
                    let has = |range: &RangeInclusive<u64>| {
                        value.is_some_and(|value| range.contains(&value.into()))
                    };
                    Vec::from_iter(ranges.iter().map(has))
                };
                let hints = Hints {
                    pkey: None,
                    service_id: values[0].map(u64::from),
                    qos_class: values[1].map(u16::from),
                    traffic_class: values[2],
                };
                (
                    coverage.profile(&hints).unwrap(),
                    Vec::from_iter(ranges.iter().zip(values).map(matches)),
                )
            };
            for _ in 0..50 {
                let (a, b) = (query(), query());
                assert_eq!(a.0 == b.0, a.1 == b.1, "seed {seed}");
                assert_eq!(
                    coverage.profile(&coverage.example(a.0)),
                    Some(a.0),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn an_unknown_policy_covers_no_hint() {
        let hinted = Hints {
            traffic_class: Some(0),
            ..Hints::default()
        };
        let profiles = [Hints::default(), hinted].map(|hints| Coverage::default().profile(&hints));
        assert_eq!(profiles, [Some(0), None]);
    }
}
