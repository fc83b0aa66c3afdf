// SPDX-License-Identifier: GPL-2.0

//! What clients do of their own accord.

use ferry_proto::proto::msg::channel::{Action, Channel, ChannelHandle as _, Config, Offer};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::{Error, Name, INLINE_MAX, NEVER, WINDOW_MIN};

use crate::client::{Client, Life, Region};
use crate::host::{pattern, Buffer, Op, SharedChannel};
use crate::ledger::{bulk_payload, payload, Entry, Purpose, INDEX_LEN};
use crate::world::World;

const CONNECT_MS: u64 = 60_000;
const BULK_LEN: usize = 3000;
const REGIONS: usize = 10;

/// The window of a channel that is to be flooded.
pub const FLOOD_WINDOW: u32 = 256 << 10;

impl World {
    fn config(&mut self, service: Name) -> Config {
        if let Some(config) = self.config {
            return Config { service, ..config };
        }
        let windows = [WINDOW_MIN, WINDOW_MIN + 808, 4 * WINDOW_MIN];
        let reserve = self.mishap(4);
        Config {
            service,
            window: if self.orderly {
                FLOOD_WINDOW
            } else {
                windows[self.rng.usize(..3)]
            },
            depth: self.rng.u32(1..=6),
            reserve,
            confirm: self.rng.bool(),
            takes_bulk: !self.mishap(10),
            atomic: self.mishap(3),
            elastic: !reserve && self.mishap(3),
            pipeline: self.rng.bool(),
            cpu: self.mishap(3).then_some(0),
        }
    }

    /// Opens a channel to a service that is named after the new client.
    pub fn connect(&mut self, node: usize, remote: usize) -> usize {
        let index = self.clients.len();
        let config = self.config(Name::new(index.to_string().as_bytes()).expect("a short name"));
        let channel = Channel::open(config, self.now + CONNECT_MS);
        let mut client = Client::new(index, node, channel, &self.wakes);
        client.confirm = config.confirm;
        self.clients.push(client);
        self.attach(index, remote);
        index
    }

    /// Makes the end that a peer has asked for.
    pub fn serve(&mut self, peer: usize, offer: &Offer) -> Result<SharedChannel, Error> {
        let name = String::from_utf8_lossy(offer.service.as_bytes());
        let opener = name
            .parse()
            .ok()
            .filter(|&it: &usize| it < self.clients.len());
        let opener = opener
            .filter(|_| !self.mishap(30))
            .ok_or(Error::NoService)?;
        let (index, config) = (self.clients.len(), self.config(offer.service));
        let channel = Channel::offered(offer.settle(config), offer);
        let mut client = Client::new(index, self.peers[peer].node, channel, &self.wakes);
        (client.peer, client.opener, client.partner) = (peer, opener, Some(opener));
        (client.confirm, client.stubborn) = (config.confirm, self.mishap(6));
        if self.clients[opener].life == Life::Connecting {
            self.clients[opener].partner = Some(index);
        }
        self.clients.push(client);
        Ok(self.clients[index].channel.clone())
    }

    pub fn close(&mut self, index: usize) {
        self.trace(format_args!("client {index} closes"));
        let client = &mut self.clients[index];
        if client.life < Life::Closing {
            client.life = Life::Closing;
            client.channel.update(|it| it.close());
        }
    }

    /// Has a connected client do something.
    pub fn act(&mut self, index: usize) {
        match self.rng.u8(..100) {
            0..2 => self.flood_both_ways(index),
            2..25 => {
                for _ in 0..self.rng.u8(1..8) {
                    let len = self.copied_len();
                    self.send(index, len);
                }
            }
            25..40 => self.send_any_op(index, Purpose::Message),
            40..55 => {
                for _ in 0..[1, 1, 1, 4][self.rng.usize(..4)] {
                    let (reply_len, reply_bulk_len) = (self.copied_len(), self.bulk_len());
                    self.send_any_op(
                        index,
                        Purpose::Request {
                            reply_len,
                            reply_bulk_len,
                        },
                    );
                }
            }
            55..62 => self.export(index),
            62..85 => self.access_region(index),
            85..91 => self.signal(index),
            91..96 => self.cancel(index),
            96..99 => self.revoke(index),
            _ => self.close(index),
        }
    }

    /// Both ends fill their windows at once, so that frames cross until the credits are spent.
    fn flood_both_ways(&mut self, index: usize) {
        // So many small messages make a channel busy.
        let len = if self.mishap(8) { 24 } else { 1000 };
        for end in self.clients[index].partner.into_iter().chain([index]) {
            while self.clients[end].life == Life::Connected && self.send(end, len).is_some() {}
        }
    }

    fn copied_len(&mut self) -> usize {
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

    /// Records an entry if its channel took it, and returns its index.
    fn note(&mut self, entry: Entry, result: Result<(), Error>) -> Option<usize> {
        let index = self.ledger.entries.len();
        match result {
            Ok(()) => {
                let Entry {
                    sender,
                    len,
                    bulk_len,
                    impatient,
                    ..
                } = entry;
                self.trace(format_args!(
                    "client {sender}: entry {index} {len}+{bulk_len} {impatient}"
                ));
                self.ledger.entries.push(entry);
                return Some(index);
            }
            Err(Error::Again) => {
                self.clients[entry.sender].blocked = true;
                self.tally.count("full windows");
            }
            Err(error) => self
                .ledger
                .expect(error == Error::Ended, "a valid call was refused"),
        }
        None
    }

    /// Sends a plain message, and returns its entry if there was room.
    pub fn send(&mut self, index: usize, len: usize) -> Option<usize> {
        let data = payload(self.ledger.entries.len(), len);
        let result = self.clients[index].channel.update(|it| it.send(&data));
        let entry = self.note(Entry::new(index, Purpose::Plain, len, 0), result)?;
        self.clients[index].plain.push_back(entry);
        Some(entry)
    }

    fn submit(&mut self, mut entry: Entry, action: Action, mut op: Op) -> Option<&Entry> {
        let index = entry.sender;
        entry.impatient = !matches!(entry.purpose, Purpose::Reply) && self.mishap(6);
        let deadline = if entry.impatient {
            self.now + self.rng.u64(1..60)
        } else {
            NEVER
        };
        op.entry = self.ledger.entries.len();
        let result = self.clients[index]
            .channel
            .update(|it| it.submit(action, op, deadline));
        let entry = self.note(entry, result)?;
        self.clients[index].ops.insert(entry);
        self.ledger.entries.last()
    }

    fn send_any_op(&mut self, index: usize, purpose: Purpose) {
        let (len, bulk_len) = (self.copied_len(), self.bulk_len());
        self.send_op(index, purpose, len, bulk_len);
    }

    pub fn send_op(&mut self, index: usize, purpose: Purpose, len: usize, bulk_len: usize) {
        let next = self.ledger.entries.len();
        let mut op = Op {
            data: payload(next, len),
            bulk: Buffer::new(bulk_payload(next, bulk_len)),
            ..Op::default()
        };
        let mut action = Action::Send;
        if let Purpose::Request {
            reply_len,
            reply_bulk_len,
        } = purpose
        {
            op.reply = vec![
                0;
                if self.mishap(10) {
                    reply_len / 2
                } else {
                    INLINE_MAX
                }
            ];
            op.reply_bulk = Buffer::new(vec![0; reply_bulk_len + self.rng.usize(..2)]);
            action = Action::Request;
        }
        self.submit(Entry::new(index, purpose, len, bulk_len), action, op);
    }

    pub fn send_replies(&mut self, index: usize) {
        while let Some(&(asked, request)) = self.clients[index].replies_due.front() {
            if let Purpose::Request {
                reply_len,
                reply_bulk_len,
            } = self.ledger.entries[asked].purpose
            {
                let op = Op {
                    data: pattern(asked, reply_len),
                    bulk: Buffer::new(bulk_payload(asked, reply_bulk_len)),
                    ..Op::default()
                };
                let entry = Entry::new(index, Purpose::Reply, reply_len, reply_bulk_len);
                if self.submit(entry, Action::Reply { request }, op).is_none() {
                    return;
                }
            }
            self.clients[index].replies_due.pop_front();
        }
    }

    fn export(&mut self, index: usize) {
        let key = self.clients[index].regions.len();
        let shadow = pattern(key, self.rng.usize(1..BULK_LEN));
        let (memory, access) = (
            Buffer::new(shadow.clone()),
            Access(self.rng.u8(1..=5).min(3)),
        );
        let client = &mut self.clients[index];
        if key < REGIONS
            && client
                .channel
                .update(|it| it.export(key as u64, memory.clone(), access))
                .is_ok()
        {
            let memory = Some(memory);
            client.regions.push(Region {
                memory,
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
            (client.regions[key].revoked, client.regions[key].in_doubt) = (true, true);
            let _already = client.channel.update(|it| it.revoke(key as u64));
            self.finish_revoking(index);
        }
    }

    /// Takes back the memory of revoked regions that the channel says are no longer lent.
    pub fn finish_revoking(&mut self, index: usize) {
        let client = &mut self.clients[index];
        for (key, region) in (0..).zip(&mut client.regions) {
            let free = region.revoked && !client.channel.peek(|it| it.is_lent(key));
            if let Some(memory) = region.memory.take_if(|_| free) {
                memory.release();
                self.tally.count("revocations");
            }
        }
    }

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
        let (key, offset) = (region as u64, start as u64);
        let bytes = pattern(self.ledger.entries.len(), len);
        let bulk = Buffer::new(bytes.clone());
        let within = shadow.get(start..start + len);
        let (action, purpose) = if self.rng.bool() {
            let allowed = within.filter(|_| access.allows(Access::READ));
            let read = allowed.map(|it| Purpose::Read {
                region,
                expected: it.to_vec(),
            });
            (Action::Read { key, offset }, read)
        } else {
            bulk.watch();
            let allowed = within.filter(|_| access.allows(Access::WRITE));
            let write = allowed.map(|_| Purpose::Write {
                region,
                source: bulk.clone(),
            });
            (Action::Write { key, offset }, write)
        };
        let entry = Entry::new(index, purpose.unwrap_or(Purpose::Forbidden), 0, len);
        let submitted = self.submit(
            entry,
            action,
            Op {
                bulk,
                ..Op::default()
            },
        );
        if let Some(&Entry {
            purpose: Purpose::Write { .. },
            impatient,
            ..
        }) = submitted
        {
            let region = &mut self.clients[owner].regions[region];
            region.shadow[start..][..len].copy_from_slice(&bytes);
            region.in_doubt |= impatient;
        }
    }

    fn signal(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let bit = client.signals.len();
        if bit < 64 && client.channel.update(|it| it.signal(1 << bit)).is_ok() {
            client.signals.push(Some(self.ledger.entries.len()));
        }
    }

    fn cancel(&mut self, index: usize) {
        let client = &self.clients[index];
        let Some(&chosen) = self.rng.choice(&client.ops) else {
            return;
        };
        let entry = &mut self.ledger.entries[chosen];
        // A reply that is given up would leave its requester waiting.
        if matches!(entry.purpose, Purpose::Reply) {
            return;
        }
        entry.impatient |= client
            .channel
            .update(|it| it.cancel(|op| op.entry == chosen));
        if let (&Purpose::Write { region, .. }, Some(owner)) = (&entry.purpose, client.partner) {
            if let Some(region) = self.clients[owner].regions.get_mut(region) {
                region.in_doubt = true;
            }
        }
        self.trace(format_args!("client {index} cancels entry {chosen}"));
    }
}
