// SPDX-License-Identifier: GPL-2.0

//! Keeping a port in a multicast group for a ULP, by joining again whenever the membership is lost.

use crate::{
    bindings,
    os::{
        net::Net,
        random,
        socket::IpMembership,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::{cache::Port, listeners::PortListener, service::Service},
    proto::backoff,
    rdma::{
        multicast::{GroupRecord, Join},
        port::{roce_gids, Interface},
        DeviceId, Gid, Transport,
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::Acquire, Arc, Mutex},
};

/// The first and the longest pause before joining again.
const PAUSE_MS: u64 = 250;
const PAUSE_MAX_MS: u64 = 256 * PAUSE_MS;
/// After a change of SM, nodes spread their joins over this long.
const SPREAD_MS: u32 = 1000;
/// How long to give the engine to read a port that has had an event.
const SETTLE_MS: u64 = 20;
/// The bits of a join state that make a member only a sender.
const SEND_ONLY: u8 = 0b1100;

/// Is given the group's record after each join, and an error after each loss or failure.
type GroupCallback = KBox<dyn Fn(Result<&GroupRecord>) + Send + Sync>;

enum JoinStage {
    /// Not a member. The next join is at this time.
    Waiting(u64),
    /// Joining or joined through ib_sa, since the port had this count of subnet events.
    InfiniBand(Join, u32),
    /// A member of an IP group on this interface. Only a member that receives needs a socket.
    Roce {
        interface: Interface,
        _socket: Option<IpMembership>,
    },
    /// The ULP has left, or the port has gone.
    Ended,
}

struct MembershipState {
    stage: JoinStage,
    failures: u32,
    /// What the ULP was last told.
    reported: Option<Result>,
    /// Has the port's events wake the work item.
    listener: Option<PortListener>,
}

/// All memberships, so that a device's removal can end those on its ports. There is one list.
#[pin_data]
pub(crate) struct Groups {
    service: Arc<Service>,
    #[pin]
    memberships: Mutex<KVec<Arc<Membership>>>,
}

impl Groups {
    pub(in crate::path) fn new(service: &Arc<Service>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            service: service.clone(),
            memberships <- new_mutex!(KVec::new()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Starts to join. `mask` is big-endian, and says which components of `record` count.
    pub(crate) fn join(
        self: &Arc<Self>,
        device: DeviceId,
        port: u32,
        record: GroupRecord,
        mask: u64,
        callback: GroupCallback,
    ) -> Result<Arc<Membership>> {
        let port = self.service.view().port_at(device, port).cloned();
        let port = port.ok_or(ENODEV)?.port;
        let is_group = match port.transport {
            Transport::InfiniBand => record.mgid.0[0] == 0xff,
            Transport::Roce => record.mgid.is_multicast(),
            Transport::Iwarp => return Err(EOPNOTSUPP),
        };
        if !is_group || !(1..16).contains(&record.join_state) {
            return Err(EINVAL);
        }
        let state = MembershipState {
            stage: JoinStage::Waiting(0),
            failures: 0,
            reported: None,
            listener: None,
        };
        let init = pin_init!(Membership {
            groups: self.clone(),
            port,
            wanted: record,
            mask,
            callback,
            state <- new_mutex!(state),
            work <- new_work!(&self.service.shared().workqueue),
        });
        let membership = Arc::pin_init(init, GFP_KERNEL)?;
        let _no_io = NoIo::enter();
        let mut memberships = self.memberships.lock();
        // Under the lock, so that either this sees the removal or `remove_port` sees the
        // membership.
        if membership.port.removed.load(Acquire) {
            return Err(ENODEV);
        }
        memberships.reserve(1, GFP_KERNEL)?;
        let listener = self.service.listen_to_ports(membership.clone())?;
        membership.state.lock().listener = Some(listener);
        memberships.push(membership.clone(), GFP_KERNEL)?;
        membership.kick();
        Ok(membership)
    }

    /// Leaves the groups on a port that is flagged as removed. ib_sa lets a device go only after
    /// that.
    pub(in crate::path) fn remove_port(&self, port: &Port) {
        for membership in self.memberships.lock().iter() {
            if membership.port.serial == port.serial {
                membership.state.lock().stage = JoinStage::Ended;
                membership.kick();
            }
        }
    }
}

/// One ULP's membership of one group on one port. The ULP owns it, and has to leave.
#[pin_data]
pub(crate) struct Membership {
    groups: Arc<Groups>,
    port: Arc<Port>,
    wanted: GroupRecord,
    mask: u64,
    callback: GroupCallback,
    #[pin]
    state: Mutex<MembershipState>,
    #[pin]
    work: Work<Self>,
}

impl Membership {
    /// Waits for the callback, unless that is the caller.
    pub(crate) fn leave(self: &Arc<Self>) {
        self.work.stop();
        let mut state = self.state.lock();
        state.stage = JoinStage::Ended;
        state.listener = None;
        drop(state);
        let mut memberships = self.groups.memberships.lock();
        memberships.retain(|other| !Arc::ptr_eq(other, self));
    }

    /// Joins an IP group, which needs no answer from anyone.
    fn join_on_roce(&self, stage: &mut JoinStage) -> Result<GroupRecord> {
        let mut record = self.wanted;
        let is_of_family = |gid: Gid| gid.to_ip().is_ipv4() == record.mgid.to_ip().is_ipv4();
        let suits = |gid| gid == record.port_gid || record.port_gid.is_zero() && is_of_family(gid);
        let found = roce_gids(&self.port.device, self.port.number).find(|&(gid, _)| suits(gid));
        let (gid, interface) = found.ok_or(EADDRNOTAVAIL)?;
        let net = Net::find(interface.net).ok_or(EADDRNOTAVAIL)?;
        let receives = record.join_state & !SEND_ONLY != 0;
        let _socket = receives
            .then(|| IpMembership::new(net, interface.index, record.mgid))
            .transpose()?;
        *stage = JoinStage::Roce { interface, _socket };
        // The values are those that rdma_cm gives a RoCE group.
        record.port_gid = gid;
        record.mtu = interface.mtu;
        record.pkey = u16::MAX;
        record.hop_limit = 64;
        if record.qkey == 0 {
            record.qkey = bindings::RDMA_UDP_QKEY.to_be();
        }
        Ok(record)
    }

    /// Joins if that is due, and otherwise checks that the membership holds. Returns the group's
    /// record when a join has succeeded, and `ENETRESET` when the membership has been lost.
    fn step(self: &Arc<Self>, stage: &mut JoinStage) -> Result<Option<GroupRecord>> {
        let view = self.groups.service.view();
        let port = view.port(self.port.serial).ok_or(ENODEV)?;
        if matches!(stage, JoinStage::Ended) {
            return Err(ENODEV);
        }
        let subnet_events = port.subnet_events.load(Acquire);
        if !port.is_settled() {
            self.kick_in(SETTLE_MS);
            return Ok(None);
        }
        match stage {
            JoinStage::Waiting(time) if *time > now_ms() => Ok(None),
            JoinStage::Waiting(_) if !port.state.active => Err(ENETDOWN),
            JoinStage::Waiting(_) if port.transport == Transport::InfiniBand => {
                /// The components that every join has: the MGID, the port's GID and the join state.
                const ALWAYS: u64 = 1 | 1 << 1 | 1 << 16;
                let mut record = self.wanted;
                if record.port_gid.is_zero() {
                    record.port_gid = *port.state.gids.first().ok_or(ENETDOWN)?;
                }
                let device = port.device.registered().ok_or(ENODEV)?;
                let mask = self.mask | ALWAYS.to_be();
                let join = Join::new(&device, port.number, &record, mask, self.clone())?;
                *stage = JoinStage::InfiniBand(join, subnet_events);
                Ok(None)
            }
            JoinStage::Waiting(_) => self.join_on_roce(stage).map(Some),
            // ib_sa takes no notice of a new SM that does not ask ports to reregister.
            JoinStage::InfiniBand(_, seen) if *seen != subnet_events => Err(ENETRESET),
            JoinStage::InfiniBand(join, _) => join.poll().transpose(),
            JoinStage::Roce { interface, .. } => {
                let mut gids = roce_gids(&port.device, port.number);
                let is_there = gids
                    .any(|(_, other)| (other.net, other.index) == (interface.net, interface.index));
                (is_there && port.state.active)
                    .then_some(None)
                    .ok_or(ENETRESET)
            }
            JoinStage::Ended => Err(ENODEV),
        }
    }

    /// Takes a step, plans any retry, and returns what the ULP has to be told.
    fn advance(self: &Arc<Self>) -> Option<Result<GroupRecord>> {
        let _no_io = NoIo::enter();
        let state = &mut *self.state.lock();
        let mut outcome = self.step(&mut state.stage).transpose();
        let is_down = outcome == Some(Err(ENETDOWN));
        match outcome {
            None => {}
            Some(Ok(_)) => state.failures = 0,
            Some(Err(error)) if error == ENODEV => state.stage = JoinStage::Ended,
            Some(Err(_)) if is_down => state.stage = JoinStage::Waiting(0),
            Some(Err(error)) => {
                let pause_ms = if error == ENETRESET {
                    u64::from(random::u32() % SPREAD_MS)
                } else {
                    let delay_ms = backoff::delay_ms(PAUSE_MS, state.failures, PAUSE_MAX_MS);
                    backoff::with_jitter(delay_ms, random::u32())
                };
                state.failures = state.failures.saturating_add(1);
                state.stage = JoinStage::Waiting(now_ms() + pause_ms);
                // A ULP is not told of losing a membership that it was never told it had.
                outcome.take_if(|_| error == ENETRESET && state.reported != Some(Ok(())));
            }
        }
        // While the port is down no timer is needed, since the port's next event wakes the work
        // item.
        if let (JoinStage::Waiting(time), false) = (&state.stage, is_down) {
            self.kick_in(time.saturating_sub(now_ms()).max(SETTLE_MS));
        }
        // The same error is reported only once in a row.
        let outcome = outcome
            .filter(|outcome| outcome.is_ok() || state.reported != Some(outcome.map(drop)))?;
        state.reported = Some(outcome.map(drop));
        Some(outcome)
    }
}

impl Task for Membership {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        if let Some(outcome) = this.advance() {
            (this.callback)(outcome.as_ref().map_err(|&error| error));
        }
    }
}
