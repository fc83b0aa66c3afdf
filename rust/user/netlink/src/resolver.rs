// SPDX-License-Identifier: GPL-2.0

//! The resolver's side of the family: questions, answers and pushes.

use std::{net::IpAddr, time::Duration};

use crate::{
    uapi::*, Attributes, Client, Destination, Errno, Gid, Message, PathRecord, Port, Query, Result,
    Selection,
};

/// A receive buffer for some ten thousand questions, more than the module ever has pending.
const BUFFER_BYTES: usize = 8 << 20;

/// The most records that one push should carry.
pub const PUSH_RECORDS_MAX: usize = 512;

/// What the kernel asks a resolver about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[repr(u32)]
pub enum Topic {
    Names = FERRY_TOPIC_NAMES,
    Addresses = FERRY_TOPIC_ADDRESSES,
    Paths = FERRY_TOPIC_PATHS,
    /// Paths, even after an event. Only an answer with an [`Answer::age`] counts then.
    #[serde(skip)]
    DatedPaths = FERRY_TOPIC_DATED_PATHS,
}

impl Topic {
    /// The topics that [`Self::of`] gives.
    pub const ALL: [Self; 3] = [Self::Names, Self::Addresses, Self::Paths];

    pub fn of(destination: &Destination) -> Self {
        match destination {
            Destination::Name(_) => Self::Names,
            Destination::Address(_) => Self::Addresses,
            Destination::Gid(_) | Destination::Lid(_) => Self::Paths,
        }
    }
}

/// A query that the kernel passes to the resolver after a cache miss.
#[derive(Clone, Debug)]
pub struct Question {
    /// The ID that the answer has to repeat.
    pub id: u64,
    pub query: Query,
}

impl Question {
    /// `None` for a message that is not a question.
    pub fn decode(message: &Message) -> Result<Option<Self>> {
        if !message.is(FERRY_CMD_RESOLVER_QUESTION) {
            return Ok(None);
        }
        Ok(Some(Self {
            id: message.attributes.require(FERRY_A_PATH_ID)?,
            query: Query::decode(&message.attributes)?,
        }))
    }
}

/// What a resolver says that a destination stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Gid(Gid),
    Address(IpAddr),
    Record(PathRecord),
}

impl Target {
    /// The destination, with an address in the form of a GID.
    pub fn gid(&self) -> Gid {
        match *self {
            Self::Gid(gid) => gid,
            Self::Address(address) => address.into(),
            Self::Record(record) => record.dgid,
        }
    }
}

/// A resolver's answer to a [`Question`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub target: Target,
    /// A name's further GIDs or addresses, in order of preference and of the kind of `target`.
    pub others: Vec<Target>,
    /// The port from which to reach a GID, unless the query has chosen one.
    pub from: Selection,
    pub pkey: Option<u16>,
    /// How long the kernel may keep the answer, if not for its usual time.
    pub lifetime: Option<Duration>,
    /// For a path from a provider that follows the fabric: how long ago the path surely held.
    pub age: Option<Duration>,
}

impl From<Target> for Answer {
    fn from(target: Target) -> Self {
        Self {
            target,
            others: Vec::new(),
            from: Selection::default(),
            pkey: None,
            lifetime: None,
            age: None,
        }
    }
}

impl Answer {
    /// An answer with as many of `targets` as the kernel has room for, in order and without
    /// repeats. `None` if there is no target.
    pub fn of(targets: impl IntoIterator<Item = Target>) -> Option<Self> {
        let mut targets = targets.into_iter();
        let mut answer = Self::from(targets.next()?);
        for target in targets {
            if answer.others.len() + 1 == FERRY_ADDRESSES_MAX {
                break;
            }
            if !answer.targets().any(|known| *known == target) {
                answer.others.push(target);
            }
        }
        Some(answer)
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        [&self.target].into_iter().chain(&self.others)
    }

    fn encode(&self) -> Attributes {
        let request = self
            .from
            .encode()
            .put_some(FERRY_A_PATH_PKEY, &self.pkey)
            .put_some(
                FERRY_A_PATH_AGE_MS,
                &self.age.map(|age| u64::from(milliseconds(age))),
            )
            .put_some(FERRY_A_PATH_EXPIRES_MS, &self.lifetime.map(milliseconds));
        let request = match &self.target {
            Target::Gid(gid) => request.put(FERRY_A_PATH_DGID, gid),
            Target::Address(address) => request.put(FERRY_A_PATH_ADDRESS, address),
            Target::Record(record) => request.put(FERRY_A_PATH_RECORD, record),
        };
        let put_other = |request: Attributes, other: &Target| match other {
            Target::Gid(gid) => request.put(FERRY_A_PATH_OTHER_DGID, gid),
            Target::Address(address) => request.put(FERRY_A_PATH_OTHER_ADDRESS, address),
            Target::Record(record) => request.put(FERRY_A_PATH_OTHER_DGID, &record.dgid),
        };
        self.others.iter().fold(request, put_other)
    }
}

pub(crate) fn milliseconds(time: Duration) -> u32 {
    time.as_millis().try_into().unwrap_or(u32::MAX)
}

impl Client {
    /// Makes this socket the resolver, and drops what any resolver said before.
    pub fn attach(&mut self, topics: &[Topic]) -> Result<()> {
        self.enlarge_buffer(BUFFER_BYTES)?;
        let add_bit = |bits: u32, &topic: &Topic| bits | (1 << topic as u32);
        let topics = topics.iter().fold(0, add_bit);
        let request = Attributes::new().put(FERRY_A_PATH_TOPICS, &topics);
        self.call(FERRY_CMD_RESOLVER_ATTACH, &request).map(drop)
    }

    /// Answers a question, or declines it with an errno.
    pub fn answer(&mut self, id: u64, answer: &std::result::Result<Answer, Errno>) -> Result<()> {
        let request = match answer {
            Ok(answer) => answer.encode(),
            Err(errno) => Attributes::new().put(FERRY_A_PATH_ERROR, &(*errno as u32)),
        };
        let request = request.put(FERRY_A_PATH_ID, &id);
        self.call(FERRY_CMD_RESOLVER_ANSWER, &request).map(drop)
    }

    /// Preloads paths that were true `age` ago. Returns how many the kernel took.
    pub fn push(
        &mut self,
        port: &Port,
        records: &[PathRecord],
        age: Duration,
        lifetime: Option<Duration>,
    ) -> Result<u32> {
        let records: Vec<_> = records.iter().flat_map(PathRecord::to_bytes).collect();
        let age_ms = u64::try_from(age.as_millis()).unwrap_or(u64::MAX);
        let request = Selection::from(port)
            .encode()
            .put(FERRY_A_PATH_RECORDS, &records)
            .put(FERRY_A_PATH_AGE_MS, &age_ms)
            .put_some(FERRY_A_PATH_EXPIRES_MS, &lifetime.map(milliseconds));
        self.call(FERRY_CMD_RESOLVER_PUSH, &request)?
            .require(FERRY_A_PATH_COUNT)
    }

    /// Drops what the resolver has said about one destination.
    pub fn withdraw(&mut self, destination: &Destination) -> Result<()> {
        // A resolver is never asked about a LID.
        if matches!(destination, Destination::Lid(_)) {
            return Ok(());
        }
        let request = destination.encode(Attributes::new());
        self.call(FERRY_CMD_RESOLVER_WITHDRAW, &request).map(drop)
    }

    /// Drops the InfiniBand paths to `dgids`, whatever their source.
    pub fn drop_changed_paths(&mut self, dgids: &[Gid]) -> Result<()> {
        for batch in dgids.chunks(PUSH_RECORDS_MAX) {
            let put = |request: Attributes, dgid| request.put(FERRY_A_PATH_CHANGED_DGID, dgid);
            self.call(
                FERRY_CMD_RESOLVER_WITHDRAW,
                &batch.iter().fold(Attributes::new(), put),
            )?;
        }
        Ok(())
    }

    /// Drops everything that the resolver has said.
    pub fn withdraw_all(&mut self) -> Result<()> {
        self.call(FERRY_CMD_RESOLVER_WITHDRAW, &Attributes::new())
            .map(drop)
    }

    pub fn has_resolver(&mut self) -> Result<bool> {
        let reply = self.call(FERRY_CMD_RESOLVER_GET, &Attributes::new())?;
        Ok(reply.flag(FERRY_A_PATH_ID))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn further_gids_follow_in_order_without_repeats_up_to_the_limit() {
        let gid = |guid| Gid::new(0xfe80 << 48, guid);
        let guids = [9, 9, 3, 9, 1, 2, 3, 4, 5, 6, 7, 8];
        let answer = Answer::of(guids.map(|guid| Target::Gid(gid(guid)))).unwrap();
        let request = answer.encode();
        assert_eq!(request.require(FERRY_A_PATH_DGID), Ok(gid(9)));
        let others = [3, 1, 2, 4, 5, 6, 7].map(gid);
        assert_eq!(request.all(FERRY_A_PATH_OTHER_DGID), Ok(others.into()));
    }

    #[test]
    fn further_addresses_may_be_of_either_family() {
        let addresses = ["192.0.2.1", "2001:db8::1", "192.0.2.2"].map(|text| text.parse().unwrap());
        let request = Answer::of(addresses.map(Target::Address)).unwrap().encode();
        assert_eq!(request.require(FERRY_A_PATH_ADDRESS), Ok(addresses[0]));
        let others = request.all(FERRY_A_PATH_OTHER_ADDRESS);
        assert_eq!(others, Ok(addresses[1..].to_vec()));
    }
}
