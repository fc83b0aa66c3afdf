// SPDX-License-Identifier: GPL-2.0

//! The events that the module multicasts: changes of ports, the SA, peers and lanes.

use serde::Serialize;

use crate::{error::errno_name, peer::identifier, uapi::*, Client, Gid, Message, Result};

const BUFFER_BYTES: usize = 1 << 20;

/// One event. Which fields are set depends on its kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Event {
    /// One of `FERRY_EVENT_*`.
    #[serde(skip)]
    pub kind: u32,
    pub device: Option<String>,
    pub port: Option<u32>,
    pub gid: Option<Gid>,
    /// The trap number, in a notice from the SA.
    pub trap: Option<u32>,
    /// The local node, unless it is the default one.
    pub node: Option<String>,
    /// The peer's node ID, in an event of a peer or a lane.
    pub node_id: Option<String>,
    pub incarnation: Option<String>,
    /// Why a lane went down, if a fault caused that.
    pub error: Option<String>,
}

impl Event {
    /// `None` for a message that is not an event.
    pub fn decode(message: &Message) -> Result<Option<Self>> {
        if !message.is(FERRY_CMD_EVENT_NTF) {
            return Ok(None);
        }
        let event = &message.attributes;
        Ok(Some(Self {
            kind: event.require(FERRY_A_EVENT_EVENT)?,
            device: event.get(FERRY_A_EVENT_DEVICE)?,
            port: event.get(FERRY_A_EVENT_PORT)?,
            gid: event.get(FERRY_A_EVENT_GID)?,
            trap: event.get(FERRY_A_EVENT_TRAP)?,
            node: event.get(FERRY_A_EVENT_NODE)?,
            node_id: event.get(FERRY_A_EVENT_NODE_ID)?.map(identifier),
            incarnation: event.get(FERRY_A_EVENT_INCARNATION)?.map(identifier),
            error: errno_name(event.get_or_default(FERRY_A_EVENT_ERROR)?),
        }))
    }

    pub fn name(&self) -> &'static str {
        label(FERRY_EVENT_LABELS, self.kind)
    }
}

impl Client {
    /// Adds [`Event`]s to this socket's notifications.
    pub fn subscribe(&mut self) -> Result<()> {
        self.enlarge_buffer(BUFFER_BYTES)?;
        self.join(FERRY_FAMILY_NAME, FERRY_MCGRP_MONITOR)
    }
}
