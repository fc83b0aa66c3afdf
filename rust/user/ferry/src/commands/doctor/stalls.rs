// SPDX-License-Identifier: GPL-2.0

//! Finding the channels whose bytes do not move. One sample cannot tell those from busy ones.

use std::{collections::BTreeMap, time::Duration};

use ferry_netlink::{
    peer::{Channel, Peer},
    uapi::{FERRY_PHASE_CLOSING, FERRY_PHASE_OPEN},
};

use super::traffic::name_of;
use crate::sessions::Sessions;

/// The end whose client does not take its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Here,
    There,
}

impl End {
    /// The bytes that this end's client has not taken.
    fn backlog(self, channel: &Channel) -> u32 {
        match self {
            Self::Here => channel.waiting,
            Self::There => channel.unacknowledged,
        }
    }

    fn is_behind(self, channel: &Channel) -> bool {
        (channel.is(FERRY_PHASE_OPEN) || channel.is(FERRY_PHASE_CLOSING))
            && (self.backlog(channel) > 0 || (self == Self::Here && channel.stalled))
    }

    fn has_moved(self, before: &Channel, now: &Channel) -> bool {
        let (backlog_before, backlog) = (self.backlog(before), self.backlog(now));
        backlog < backlog_before
            || match self {
                Self::Here => now.received != before.received,
                // New messages that left the backlog as it was have taken the place of others.
                Self::There => now.sent != before.sent && backlog == backlog_before,
            }
    }
}

/// The channels that have been behind in every sample, each as it was in the latest.
pub(super) struct Stalls(Vec<(End, Channel)>);

impl Stalls {
    pub(super) fn among(channels: Vec<Channel>) -> Self {
        let ends = channels
            .iter()
            .flat_map(|it| [(End::Here, it), (End::There, it)]);
        let behind = ends.filter(|(end, channel)| end.is_behind(channel));
        Self(behind.map(|(end, it)| (end, it.clone())).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn drop_those_that_moved(&mut self, sample: Vec<Channel>) {
        let sample: BTreeMap<_, _> = sample.into_iter().map(|it| (it.id, it)).collect();
        self.0
            .retain_mut(|(end, before)| match sample.get(&before.id) {
                Some(now) if end.is_behind(now) && !end.has_moved(before, now) => {
                    before.clone_from(now);
                    true
                }
                _ => false,
            });
    }

    /// One for each session, service and end, however many channels that has.
    pub(super) fn causes<'a>(
        &self,
        sessions: &'a Sessions,
        watched: Duration,
    ) -> Vec<(&'a Peer, String)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (end, it) in &self.0 {
            let key = (*end, it.session, &it.client, &it.service);
            groups.entry(key).or_default().push(it);
        }
        let cause = |((end, session, client, service), channels): (_, Vec<&Channel>)| {
            let (end, session): (End, Option<u64>) = (end, session);
            let peer = &sessions.get(&session?)?.peer;
            let (name, seconds) = (name_of(peer), watched.as_secs_f64());
            let bytes: u64 = channels.iter().map(|it| u64::from(end.backlog(it))).sum();
            let which = match &channels[..] {
                [only] => format!("channel {}", only.id),
                _ => format!("{} channels", channels.len()),
            };
            let cause = match end {
                End::Here => format!(
                    "the service {service} is stalled here: for {seconds:.1} s its client \
                     {client} has taken none of {bytes} bytes from {name} on {which}: see dmesg, \
                     and restart that client"
                ),
                // With no lane, no acknowledgement could arrive.
                End::There if !peer.connected => return None,
                End::There => format!(
                    "the service {service} is stalled on {name}: for {seconds:.1} s it has taken \
                     none of {bytes} bytes on {which}: run 'ferry doctor' there, and restart the \
                     client that it names"
                ),
            };
            Some((peer, cause))
        };
        groups.into_iter().filter_map(cause).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sample is unacknowledged, sent, waiting and received.
    fn stalled_ends(samples: &[[u32; 4]]) -> Vec<End> {
        let mut samples = samples
            .iter()
            .map(|&[unacknowledged, sent, waiting, received]| {
                vec![Channel {
                    phase: "open",
                    unacknowledged,
                    sent: sent.into(),
                    waiting,
                    received: received.into(),
                    ..Channel::default()
                }]
            });
        let mut stalls = Stalls::among(samples.next().unwrap());
        samples.for_each(|sample| stalls.drop_those_that_moved(sample));
        stalls.0.iter().map(|(end, _)| *end).collect()
    }

    #[test]
    fn a_backlog_that_only_grows_is_a_stall() {
        assert_eq!(
            stalled_ends(&[[8, 1, 0, 0], [16, 2, 0, 5], [16, 2, 0, 9]]),
            [End::There]
        );
        assert_eq!(stalled_ends(&[[0, 1, 8, 3], [0, 7, 16, 3]]), [End::Here]);
    }

    #[test]
    fn a_window_that_is_always_full_is_no_stall_while_messages_pass() {
        assert_eq!(
            stalled_ends(&[[64, 1, 64, 1], [64, 2, 64, 2], [64, 2, 64, 2]]),
            []
        );
        assert_eq!(stalled_ends(&[[64, 1, 64, 1], [32, 1, 32, 1]]), []);
    }
}
