// SPDX-License-Identifier: GPL-2.0

//! Which ports the module's events concern, and how.

use std::collections::HashSet;

use ferry_netlink::{uapi::*, Event, Port};

use crate::port_id::PortId;

/// The SA's traps that say that a port has joined (64) or left (65) the fabric.
pub const PORT_TRAPS: [u32; 2] = [64, 65];

/// Whether the event is about a local port, so that the ports have to be read again.
pub fn is_local(event: &Event) -> bool {
    matches!(
        event.kind,
        FERRY_EVENT_PORT_ADDED..=FERRY_EVENT_REREGISTER | FERRY_EVENT_PORT_RENAMED
    )
}

/// An event that stands for lost events. It names no port, so it affects all of them.
pub fn unknown() -> Event {
    Event {
        kind: FERRY_EVENT_PORT_ADDED,
        ..Event::default()
    }
}

/// The local ports that a batch of events affects.
#[derive(Default)]
pub struct AffectedPorts {
    /// The ports that had any event of their own.
    pub touched: HashSet<PortId>,
    /// The ports that were added or removed, or went up or down. They have lost their paths, even
    /// if they look as they did before.
    pub restarted: HashSet<PortId>,
    /// The InfiniBand ports to which the SA may now show other nodes.
    pub subnets: HashSet<PortId>,
}

impl AffectedPorts {
    /// An event has the name that its device had at the time, and the device may have been renamed.
    /// So the name is sought among the ports both `before` and `after` the events.
    pub fn of(events: &[Event], before: &[Port], after: &[Port]) -> Self {
        let mut affected = Self::default();
        for event in events {
            let is_restart = matches!(event.kind, FERRY_EVENT_PORT_ADDED..=FERRY_EVENT_PORT_DOWN);
            let changes_subnet = match event.kind {
                FERRY_EVENT_NOTICE => event.trap.is_some_and(|trap| PORT_TRAPS.contains(&trap)),
                FERRY_EVENT_LID_CHANGED | FERRY_EVENT_PORT_RENAMED => false,
                _ => is_local(event),
            };
            let ports = before.iter().chain(after);
            for port in ports.filter(|port| port.matches(event.device.as_deref(), event.port)) {
                let id = PortId::of(port);
                affected.touched.extend(is_local(event).then_some(id));
                affected.restarted.extend(is_restart.then_some(id));
                let is_in_subnet = changes_subnet && port.is_infiniband();
                affected.subnets.extend(is_in_subnet.then_some(id));
            }
        }
        affected
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{event, infiniband, roce};

    #[test]
    fn only_an_event_of_a_subnet_makes_its_node_table_old() {
        let ports = [infiniband("a", 1), infiniband("b", 2), roce("r", 1)];
        let subnets = |event| Vec::from_iter(AffectedPorts::of(&[event], &ports, &ports).subnets);
        let notice = |trap| Event {
            trap: Some(trap),
            ..event(FERRY_EVENT_NOTICE, "b")
        };
        assert_eq!(subnets(event(FERRY_EVENT_GID_CHANGED, "r")), []);
        assert_eq!(subnets(event(FERRY_EVENT_PORT_RENAMED, "a")), []);
        assert_eq!(subnets(notice(66)), []);
        assert_eq!(subnets(notice(64)), [PortId::of(&ports[1])]);
        let new_sm = event(FERRY_EVENT_SM_CHANGED, "a");
        assert_eq!(subnets(new_sm), [PortId::of(&ports[0])]);
        assert_eq!(subnets(unknown()).len(), 2);
    }
}
