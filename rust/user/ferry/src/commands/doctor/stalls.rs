// SPDX-License-Identifier: GPL-2.0

//! Finding the channels whose bytes do not move. One sample cannot tell a stalled channel from a
//! busy one, so several are compared.

use std::{collections::BTreeMap, time::Duration};

use ferry_netlink::{
    uapi::{FERRY_PHASE_CLOSING, FERRY_PHASE_OPEN},
    Channel, Peer,
};

use super::traffic::name_of;
use crate::sessions::Sessions;

/// The end of a channel whose client does not take its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Local,
    Remote,
}

impl End {
    /// The bytes that this end's client has not taken.
    fn backlog(self, channel: &Channel) -> u32 {
        match self {
            Self::Local => channel.waiting,
            Self::Remote => channel.unacknowledged,
        }
    }

    /// Whether this end's client has anything to take.
    fn is_behind(self, channel: &Channel) -> bool {
        (channel.is(FERRY_PHASE_OPEN) || channel.is(FERRY_PHASE_CLOSING))
            && (self.backlog(channel) > 0 || (self == Self::Local && channel.stalled))
    }

    /// Whether this end's client has taken anything between two samples.
    fn has_moved(self, before: &Channel, now: &Channel) -> bool {
        let (backlog_before, backlog) = (self.backlog(before), self.backlog(now));
        backlog < backlog_before
            || match self {
                Self::Local => now.received != before.received,
                // If messages were sent and the backlog has not grown, others were acknowledged.
                Self::Remote => now.sent != before.sent && backlog == backlog_before,
            }
    }
}

/// The channels that have been behind, and have not moved, in every sample so far. Each is kept as
/// it was in the latest sample.
pub(super) struct Stalls(Vec<(End, Channel)>);

impl Stalls {
    /// Starts from the first sample.
    pub(super) fn new(channels: Vec<Channel>) -> Self {
        let mut behind = Vec::new();
        for channel in &channels {
            for end in [End::Local, End::Remote] {
                behind.extend(end.is_behind(channel).then(|| (end, channel.clone())));
            }
        }
        Self(behind)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn retain_stalled(&mut self, sample: Vec<Channel>) {
        let by_id = |channel: Channel| (channel.id, channel);
        let sample: BTreeMap<_, _> = sample.into_iter().map(by_id).collect();
        self.0
            .retain_mut(|(end, before)| match sample.get(&before.id) {
                Some(now) if end.is_behind(now) && !end.has_moved(before, now) => {
                    before.clone_from(now);
                    true
                }
                _ => false,
            });
    }

    /// A message for each group of stalled channels with the same session, client, service and end.
    /// `watched` is how long the samples have been taken.
    pub(super) fn causes<'a>(
        &self,
        sessions: &'a Sessions,
        watched: Duration,
    ) -> Vec<(&'a Peer, String)> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (end, channel) in &self.0 {
            let key = (*end, channel.session, &channel.client, &channel.service);
            groups.entry(key).or_default().push(channel);
        }
        let cause = |((end, session, client, service), channels): (_, Vec<&Channel>)| {
            let (end, session): (End, Option<u64>) = (end, session);
            let peer = &sessions.get(&session?)?.peer;
            let (name, seconds) = (name_of(peer), watched.as_secs_f64());
            let backlogs = channels.iter().map(|channel| end.backlog(channel));
            let bytes: u64 = backlogs.map(u64::from).sum();
            let which = match &channels[..] {
                [only] => format!("channel {}", only.id),
                _ => format!("{} channels", channels.len()),
            };
            let cause = match end {
                End::Local => format!(
                    "the service {service} is stalled here: for {seconds:.1} s its client \
                     {client} has taken none of {bytes} bytes from {name} on {which}: see dmesg, \
                     and restart that client"
                ),
                // With no lane, no acknowledgement could arrive.
                End::Remote if !peer.connected => return None,
                End::Remote => format!(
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
        let sample = |&[unacknowledged, sent, waiting, received]: &[u32; 4]| {
            vec![Channel {
                phase: "open",
                unacknowledged,
                sent: sent.into(),
                waiting,
                received: received.into(),
                ..Channel::default()
            }]
        };
        let mut samples = samples.iter().map(sample);
        let mut stalls = Stalls::new(samples.next().unwrap());
        samples.for_each(|sample| stalls.retain_stalled(sample));
        stalls.0.iter().map(|(end, _)| *end).collect()
    }

    #[test]
    fn a_backlog_that_only_grows_is_a_stall() {
        let growing = [[8, 1, 0, 0], [16, 2, 0, 5], [16, 2, 0, 9]];
        assert_eq!(stalled_ends(&growing), [End::Remote]);
        assert_eq!(stalled_ends(&[[0, 1, 8, 3], [0, 7, 16, 3]]), [End::Local]);
    }

    #[test]
    fn a_window_that_is_always_full_is_no_stall_while_messages_pass() {
        let full = [[64, 1, 64, 1], [64, 2, 64, 2], [64, 2, 64, 2]];
        assert_eq!(stalled_ends(&full), []);
        assert_eq!(stalled_ends(&[[64, 1, 64, 1], [32, 1, 32, 1]]), []);
    }
}
