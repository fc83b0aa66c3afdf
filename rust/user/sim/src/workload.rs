// SPDX-License-Identifier: GPL-2.0

//! The calls that clients make on their channels, most of them chosen at random.

use ferry_proto::proto::msg::channel::{
    Channel, ChannelConfig, ChannelHandle as _, Offer, OpAction,
};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::{Error, Name, CONNECT_DATA_MAX, INLINE_MAX, NEVER, WINDOW_MIN};

use crate::client::{Client, ClientState, Region};
use crate::history::{bulk_payload, payload, Submission, SubmissionKind, INDEX_LEN};
use crate::host::{pattern, Buffer, Op, SharedChannel, SimHost};
use crate::world::World;

const CONNECT_MS: u64 = 60_000;
const BULK_LEN: usize = 3000;
const REGIONS: usize = 10;

/// The window of a channel that is to be flooded.
pub const FLOOD_WINDOW: u32 = 256 << 10;

impl World {
    fn config(&mut self, service: Name) -> ChannelConfig {
        if let Some(config) = self.config {
            return ChannelConfig { service, ..config };
        }
        let windows = [WINDOW_MIN, WINDOW_MIN + 808, 4 * WINDOW_MIN];
        let reserve = self.one_in(4);
        ChannelConfig {
            service,
            window: if self.is_fault_free {
                FLOOD_WINDOW
            } else {
                windows[self.rng.usize(..3)]
            },
            depth: self.rng.u32(1..=6),
            reserve,
            reports_delivery: self.rng.bool(),
            takes_bulk: !self.one_in(10),
            atomic: self.one_in(3),
            elastic: !reserve && self.one_in(3),
            pipeline: self.rng.bool(),
            cpu: self.one_in(3).then_some(0),
        }
    }

    /// Opens a channel to a service that is named after the new client.
    pub fn connect(&mut self, node: usize, remote: usize) -> usize {
        let index = self.clients.len();
        let config = self.config(Name::new(index.to_string().as_bytes()).expect("a short name"));
        let mut channel = Channel::open(config, self.now + CONNECT_MS);
        let mut data = Vec::new();
        if self.one_in(4) {
            data = pattern(
                index,
                self.rng
                    .usize(1..=CONNECT_DATA_MAX + 20)
                    .min(CONNECT_DATA_MAX),
            );
            let copy = Channel::<SimHost>::copy_connect_data(&data).expect("memory");
            channel.set_open_options(copy, false);
        }
        let mut client = Client::new(index, node, channel, &self.wakes);
        client.connect_data = data;
        client.reports_delivery = config.reports_delivery;
        self.clients.push(client);
        self.attach(index, remote);
        index
    }

    /// Makes the acceptor's client and channel for an `Open`, or occasionally refuses.
    pub fn accept_offer(&mut self, peer: usize, offer: &Offer) -> Result<SharedChannel, Error> {
        let name = String::from_utf8_lossy(offer.service.as_bytes());
        let opener = match name.parse::<usize>() {
            Ok(opener) if opener < self.clients.len() && !self.one_in(30) => opener,
            _ => return Err(Error::NoService),
        };
        let data = offer.data.as_bytes();
        self.history.check(
            data == self.clients[opener].connect_data,
            "connect data was damaged",
        );
        if !data.is_empty() {
            self.tally.count("connects with data");
        }
        let index = self.clients.len();
        let config = self.config(offer.service);
        let channel = Channel::offered(offer.negotiate(config), offer);
        let mut client = Client::new(index, self.peers[peer].node, channel, &self.wakes);
        client.peer = peer;
        client.opener = opener;
        client.partner = Some(opener);
        client.reports_delivery = config.reports_delivery;
        client.is_stalled = self.one_in(6);
        if self.clients[opener].state == ClientState::Connecting {
            self.clients[opener].partner = Some(index);
        }
        self.clients.push(client);
        Ok(self.channel(index).clone())
    }

    pub fn close(&mut self, index: usize) {
        self.trace(format_args!("client {index} closes"));
        let client = &mut self.clients[index];
        // This also cuts a graceful close short.
        if client.state < ClientState::Closed {
            client.state = ClientState::Closing;
            client.ending.has_left = true;
            client.ending.graceful_until = None;
            client.channel.update(Channel::close);
        }
    }

    /// Has a connected client make a random call.
    pub fn act(&mut self, index: usize) {
        match self.rng.u8(..100) {
            0..2 => self.flood_both_ways(index),
            2..25 => {
                for _ in 0..self.rng.u8(1..8) {
                    let len = self.inline_len();
                    self.send(index, len);
                }
            }
            25..40 => self.send_any_op(index, SubmissionKind::Message),
            40..55 => {
                for _ in 0..[1, 1, 1, 4][self.rng.usize(..4)] {
                    let request = SubmissionKind::Request {
                        reply_len: self.inline_len(),
                        reply_bulk_len: self.bulk_len(),
                    };
                    self.send_any_op(index, request);
                }
            }
            55..62 => self.export(index),
            62..85 => self.access_region(index),
            85..91 => self.signal(index),
            91..96 => self.cancel(index),
            96..99 => self.revoke(index),
            _ if self.one_in(3) => self.shutdown(index),
            _ => self.close_at_random(index),
        }
    }

    /// Both ends fill their windows at once, so that frames cross until the credits are spent.
    fn flood_both_ways(&mut self, index: usize) {
        // A window of small messages makes the channel busy enough to get a further queue.
        let len = if self.one_in(8) { 24 } else { 1000 };
        for end in self.clients[index].partner.into_iter().chain([index]) {
            while self.clients[end].state == ClientState::Connected && self.send(end, len).is_some()
            {
            }
        }
    }

    fn inline_len(&mut self) -> usize {
        match self.rng.u8(..10) {
            0 => INLINE_MAX,
            1 => self.rng.usize(INDEX_LEN..=INLINE_MAX),
            _ => self.rng.usize(INDEX_LEN..100),
        }
    }

    fn bulk_len(&mut self) -> usize {
        let most = [1, 1, 1, BULK_LEN / 4, BULK_LEN, 4 * BULK_LEN][self.rng.usize(..6)];
        self.rng.usize(..most)
    }

    /// Adds an entry to the history if its channel accepted the call, and returns its index.
    fn record(&mut self, entry: Submission, result: Result<(), Error>) -> Option<usize> {
        let index = self.history.entries.len();
        match result {
            Ok(()) => {
                let has_shut_down = self.clients[entry.sender].ending.has_shut_down;
                assert!(
                    !has_shut_down || !entry.is_ordered(),
                    "sent after a shutdown"
                );
                self.trace(format_args!(
                    "client {}: entry {index} {}+{} {}",
                    entry.sender, entry.len, entry.bulk_len, entry.may_be_cancelled
                ));
                self.history.entries.push(entry);
                return Some(index);
            }
            Err(Error::Again) => {
                self.clients[entry.sender].blocked = true;
                self.tally.count("full windows");
            }
            Err(error) => self
                .history
                .check(error == Error::Ended, "a valid call was refused"),
        }
        None
    }

    /// Sends a plain message, and returns its entry if there was room.
    pub fn send(&mut self, index: usize, len: usize) -> Option<usize> {
        let data = payload(self.history.entries.len(), len);
        let result = self.channel(index).update(|channel| channel.send(&data));
        let entry = Submission::new(index, SubmissionKind::Plain, len, 0);
        let entry = self.record(entry, result)?;
        self.clients[index].plain.push_back(entry);
        Some(entry)
    }

    /// Submits an operation, at times with a deadline. Returns its entry if the channel took it.
    fn submit(
        &mut self,
        mut entry: Submission,
        action: OpAction,
        mut op: Op,
    ) -> Option<&Submission> {
        let index = entry.sender;
        entry.may_be_cancelled = !matches!(entry.kind, SubmissionKind::Reply) && self.one_in(6);
        let deadline = if entry.may_be_cancelled {
            self.now + self.rng.u64(1..60)
        } else {
            NEVER
        };
        op.entry = self.history.entries.len();
        let result = self.channel(index).submit(action, op, deadline);
        let entry = self.record(entry, result)?;
        self.clients[index].ops.insert(entry);
        self.history.entries.last()
    }

    fn send_any_op(&mut self, index: usize, kind: SubmissionKind) {
        let len = self.inline_len();
        let bulk_len = self.bulk_len();
        self.send_op(index, kind, len, bulk_len);
    }

    pub fn send_op(&mut self, index: usize, kind: SubmissionKind, len: usize, bulk_len: usize) {
        let next = self.history.entries.len();
        let mut op = Op {
            data: payload(next, len),
            bulk: Buffer::new(bulk_payload(next, bulk_len)),
            ..Op::default()
        };
        let mut action = OpAction::Send;
        if let SubmissionKind::Request {
            reply_len,
            reply_bulk_len,
        } = kind
        {
            // Sometimes the reply does not fit.
            let is_short = self.one_in(10);
            op.reply = vec![0; if is_short { reply_len / 2 } else { INLINE_MAX }];
            // Sometimes the requester lends a key that the reply has no use for.
            let spare = if self.one_in(10) {
                BULK_LEN
            } else {
                self.rng.usize(..2)
            };
            op.reply_bulk = Buffer::new(vec![0; reply_bulk_len + spare]);
            action = OpAction::Request;
        }
        self.submit(Submission::new(index, kind, len, bulk_len), action, op);
    }

    /// Answers the client's requests in order, until the channel is full.
    pub fn send_replies(&mut self, index: usize) {
        while let Some(&(asked, request)) = self.clients[index].replies_due.front() {
            if let SubmissionKind::Request {
                reply_len,
                reply_bulk_len,
            } = self.history.entries[asked].kind
            {
                if reply_bulk_len == 0 && asked % 2 == 0 {
                    if !self.reply_copy(index, request, &pattern(asked, reply_len)) {
                        return;
                    }
                    self.clients[index].replies_due.pop_front();
                    continue;
                }
                let op = Op {
                    data: pattern(asked, reply_len),
                    bulk: Buffer::new(bulk_payload(asked, reply_bulk_len)),
                    ..Op::default()
                };
                let entry =
                    Submission::new(index, SubmissionKind::Reply, reply_len, reply_bulk_len);
                let action = OpAction::Reply { request };
                if self.submit(entry, action, op).is_none() {
                    return;
                }
            }
            self.clients[index].replies_due.pop_front();
        }
    }

    /// Sends a reply that has no completion, and so no entry. Returns whether there was room.
    fn reply_copy(&mut self, index: usize, request: u64, data: &[u8]) -> bool {
        let result = self
            .channel(index)
            .update(|channel| channel.reply_copy(request, data));
        match result {
            Ok(()) => self.tally.count("copied replies"),
            Err(Error::Again) => self.clients[index].blocked = true,
            Err(error) => assert_eq!(error, Error::Ended),
        }
        result.is_ok()
    }

    fn export(&mut self, index: usize) {
        let key = self.clients[index].regions.len();
        let shadow = pattern(key, self.rng.usize(1..BULK_LEN));
        let memory = Buffer::new(shadow.clone());
        // Three regions in five allow both reads and writes.
        let access = Access(self.rng.u8(1..=5).min(3));
        let export = |channel: &mut Channel<_>| channel.export(key as u64, memory.clone(), access);
        if key < REGIONS && self.channel(index).update(export).is_ok() {
            self.clients[index].regions.push(Region {
                memory: Some(memory),
                access,
                shadow,
                revoked: false,
                in_doubt: false,
            });
        }
    }

    fn revoke(&mut self, index: usize) {
        let client = &mut self.clients[index];
        if let Some(key) = self.rng.choice(0..client.regions.len()) {
            client.regions[key].revoked = true;
            client.regions[key].in_doubt = true;
            // The region may have been revoked already.
            let _ = client.channel.update(|channel| channel.revoke(key as u64));
            self.finish_revoking(index);
        }
    }

    /// Takes back the memory of revoked regions that the channel says are no longer lent.
    pub fn finish_revoking(&mut self, index: usize) {
        let client = &mut self.clients[index];
        for (key, region) in (0..).zip(&mut client.regions) {
            let free = region.revoked && !client.channel.peek(|channel| channel.is_lent(key));
            if let Some(memory) = region.memory.take_if(|_| free) {
                memory.release();
                self.tally.count("revocations");
            }
        }
    }

    /// Reads or writes a random range of one of the partner's regions, at times beyond its end.
    fn access_region(&mut self, index: usize) {
        let Some(owner) = self.clients[index].partner else {
            return;
        };
        let Some(region) = self.rng.choice(0..self.clients[owner].regions.len()) else {
            return;
        };
        let Region {
            access, ref shadow, ..
        } = self.clients[owner].regions[region];
        let start = self.rng.usize(..shadow.len());
        let len = self.rng.usize(1..=shadow.len() - start)
            + usize::from(self.rng.u8(..20) == 0) * BULK_LEN;
        let key = region as u64;
        let offset = start as u64;
        let bytes = pattern(self.history.entries.len(), len);
        let bulk = Buffer::new(bytes.clone());
        let within = shadow.get(start..start + len);
        let (action, kind) = if self.rng.bool() {
            let allowed = within.filter(|_| access.allows(Access::READ));
            let read = allowed.map(|bytes| SubmissionKind::Read {
                region,
                expected: bytes.to_vec(),
            });
            (OpAction::Read { key, offset }, read)
        } else {
            bulk.mark_write_source();
            let allowed = within.filter(|_| access.allows(Access::WRITE));
            let write = allowed.map(|_| SubmissionKind::Write {
                region,
                source: bulk.clone(),
            });
            (OpAction::Write { key, offset }, write)
        };
        let entry = Submission::new(index, kind.unwrap_or(SubmissionKind::Forbidden), 0, len);
        let op = Op {
            bulk,
            ..Op::default()
        };
        let Some(entry) = self.submit(entry, action, op) else {
            return;
        };
        if let SubmissionKind::Write { .. } = entry.kind {
            let may_be_cancelled = entry.may_be_cancelled;
            let region = &mut self.clients[owner].regions[region];
            region.shadow[start..][..len].copy_from_slice(&bytes);
            region.in_doubt |= may_be_cancelled;
        }
    }

    fn signal(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let bit = client.signals.len();
        if bit < 64
            && client
                .channel
                .update(|channel| channel.signal(1 << bit))
                .is_ok()
        {
            client.signals.push(Some(self.history.entries.len()));
        }
    }

    fn cancel(&mut self, index: usize) {
        let client = &self.clients[index];
        let Some(&chosen) = self.rng.choice(&client.ops) else {
            return;
        };
        let entry = &mut self.history.entries[chosen];
        // A cancelled reply would leave its requester waiting.
        if matches!(entry.kind, SubmissionKind::Reply) {
            return;
        }
        entry.may_be_cancelled |= client
            .channel
            .update(|channel| channel.cancel(|op| op.entry == chosen));
        if let (&SubmissionKind::Write { region, .. }, Some(owner)) = (&entry.kind, client.partner)
        {
            if let Some(region) = self.clients[owner].regions.get_mut(region) {
                region.in_doubt = true;
            }
        }
        self.trace(format_args!("client {index} cancels entry {chosen}"));
    }
}
