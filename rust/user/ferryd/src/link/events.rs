// SPDX-License-Identifier: GPL-2.0

//! Which ports the module's events concern, and how.

use std::collections::HashSet;

use ferry_netlink::{event::Event, port::Port, uapi::*};

use crate::port_id::PortId;

/// The notices that a port has joined or left the fabric.
const PORT_TRAPS: [u32; 2] = [64, 65];

/// Whether the ports have to be read again.
pub fn is_local(event: &Event) -> bool {
    matches!(
        event.kind,
        FERRY_EVENT_PORT_ADDED..=FERRY_EVENT_REREGISTER | FERRY_EVENT_PORT_RENAMED
    )
}

/// Stands for events that were lost: anything may have happened to any port.
pub fn unknown() -> Event {
    Event {
        kind: FERRY_EVENT_PORT_ADDED,
        ..Event::default()
    }
}

/// The ports of some events.
#[derive(Default)]
pub struct Impact {
    /// Those that had any event of their own.
    pub touched: HashSet<PortId>,
    /// Those that have come, gone, or gone up or down. They have lost their paths, even if they
    /// look as they did.
    pub restarted: HashSet<PortId>,
    /// Those on InfiniBand to which the SA may now show other nodes.
    pub subnets: HashSet<PortId>,
}

impl Impact {
    /// An event has the name that its device had then, so it is sought among the ports both as
    /// they were `before` and as they are `after` the events.
    pub fn of(events: &[Event], before: &[Port], after: &[Port]) -> Self {
        let mut impact = Self::default();
        for event in events {
            let is_restart = matches!(event.kind, FERRY_EVENT_PORT_ADDED..=FERRY_EVENT_PORT_DOWN);
            let changes_subnet = match event.kind {
                FERRY_EVENT_NOTICE => event.trap.is_some_and(|it| PORT_TRAPS.contains(&it)),
                FERRY_EVENT_LID_CHANGED | FERRY_EVENT_PORT_RENAMED => false,
                _ => is_local(event),
            };
            let ports = before.iter().chain(after);
            for port in ports.filter(|it| it.matches(event.device.as_deref(), event.port)) {
                let id = PortId::of(port);
                impact.touched.extend(is_local(event).then_some(id));
                impact.restarted.extend(is_restart.then_some(id));
                impact
                    .subnets
                    .extend((changes_subnet && port.is_infiniband()).then_some(id));
            }
        }
        impact
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{event, infiniband, roce};

    #[test]
    fn only_news_of_a_subnet_makes_its_node_table_old() {
        let ports = [infiniband("a", 1), infiniband("b", 2), roce("r", 1)];
        let subnets = |event| Vec::from_iter(Impact::of(&[event], &ports, &ports).subnets);
        let notice = |trap| Event {
            trap: Some(trap),
            ..event(FERRY_EVENT_NOTICE, "b")
        };
        assert_eq!(subnets(event(FERRY_EVENT_GID_CHANGED, "r")), []);
        assert_eq!(subnets(event(FERRY_EVENT_PORT_RENAMED, "a")), []);
        assert_eq!(subnets(notice(66)), []);
        assert_eq!(subnets(notice(64)), [PortId::of(&ports[1])]);
        assert_eq!(
            subnets(event(FERRY_EVENT_SM_CHANGED, "a")),
            [PortId::of(&ports[0])]
        );
        assert_eq!(subnets(unknown()).len(), 2);
    }
}
