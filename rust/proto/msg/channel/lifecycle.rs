// SPDX-License-Identifier: GPL-2.0

//! The state machine that opens and closes a channel.
//!
//! ```text
//! Opening --+
//!           +--> Open --> Closing --> Gone
//! Offered --+
//! ```
//!
//! A refusal or an early close skips `Open`, and the loss of the peer leads straight to `Gone`.
//!
//! Closing is a handshake. Each end's `Close` states the final offset up to which its client has
//! taken records, which tells the other end the outcome of every record that it sent. An end is
//! `Gone` once it has the peer's `Close` and knows that the peer has its own.

use super::config::ChannelConfig;
use crate::proto::gid::Gid;
use crate::proto::msg::frame::{Accept, Close, FrameWriter, Open, OpenData, Refusal};
use crate::proto::msg::frame::{ALIGN, HAS_DATA, RESERVE, SEEN, WATCH};
use crate::proto::msg::{require, Error, Time, Violation, PEER_RESPONSE_TICKS, WINDOW_MIN};
use core::mem::replace;
use zerocopy::{FromBytes as _, IntoBytes as _};

/// The state of one end of a channel. It only ever moves to a later variant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChannelPhase {
    /// This end has asked for the channel, and the peer has not answered.
    #[default]
    Opening,
    /// The peer has asked for the channel, and the service has not answered.
    Offered,
    /// The channel carries messages.
    Open,
    /// The close handshake is under way.
    Closing,
    /// Nothing more is expected from the peer, except the return of lent memory.
    Gone,
}

/// What a valid `Accept` chunk means.
pub(super) enum AcceptResult {
    /// The channel has become open.
    Opened,
    /// The chunk is a retransmission.
    Repeated,
    /// A late copy of the `Open` has made a second end, so the peer has forgotten the first.
    PeerForgot,
}

/// A channel's phase and IDs, and the `Open`, `Accept` and `Close` chunks that it has to send.
#[derive(Default)]
pub(super) struct Lifecycle {
    phase: ChannelPhase,
    pub(super) is_opener: bool,
    /// This end's ID for the channel, or 0 while the channel is in no session.
    pub(super) local_id: u32,
    /// The peer's ID for the channel, or 0 until it is known.
    remote_id: u32,
    /// The peer's end is known to be open. An acceptor learns this from the first chunk that
    /// comes after its `Accept`. Until then, a chunk on another queue could overtake the `Accept`.
    is_peer_open: bool,

    /// The `Open` only asks to watch the service.
    pub(super) is_watch: bool,
    /// The service's reason for refusing the channel, or 0.
    pub(super) refusal: u32,
    /// The address that the `Open` names, which the peer has to have.
    expected_address: Option<Gid>,
    /// The peer has answered that it does not have `expected_address`.
    is_misdirected: bool,
    /// The time at which the channel ends if it is still opening.
    pub(super) open_deadline: Time,
    /// The error with which the channel ends if `open_deadline` passes, in place of a timeout.
    pub(super) open_error: Option<Error>,

    open_due: bool,
    accept_due: bool,
    close_due: bool,

    /// The status for this end's `Close`.
    close_reason: Option<Error>,
    /// The peer's `Close` has arrived, with a valid final acknowledgement.
    pub(super) has_peer_closed: bool,
    /// The peer's `Reset` has arrived, so any later chunk is ignored.
    pub(super) has_peer_reset: bool,
    /// Ticks spent in [`ChannelPhase::Closing`].
    closing_ticks: u8,
}

impl Lifecycle {
    /// Returns the state of the end that opens the channel, and that gives up at `open_deadline`.
    pub(super) fn opener(open_deadline: Time) -> Self {
        Self {
            is_opener: true,
            is_peer_open: true,
            open_deadline,
            ..Self::default()
        }
    }

    /// Returns the state of the end that has received an `Open`.
    pub(super) fn acceptor(remote_id: u32) -> Self {
        Self {
            phase: ChannelPhase::Offered,
            remote_id,
            ..Self::default()
        }
    }

    pub(super) fn phase(&self) -> ChannelPhase {
        self.phase
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == ChannelPhase::Open
    }

    pub(super) fn remote_id(&self) -> u32 {
        self.remote_id
    }

    pub(super) fn is_peer_open(&self) -> bool {
        self.is_peer_open
    }

    pub(super) fn join_session(&mut self, local_id: u32) {
        self.local_id = local_id;
        self.open_due = self.phase == ChannelPhase::Opening;
    }

    /// Gives up the local ID. Returns whether the peer has to be sent a `Reset`.
    pub(super) fn leave_session(&mut self) -> bool {
        self.local_id = 0;
        self.phase == ChannelPhase::Gone && !self.has_peer_reset
    }

    pub(super) fn expect_address(&mut self, address: Option<Gid>) {
        self.expected_address = address;
        self.is_misdirected = false;
    }

    /// The expected address, if the peer has refused the `Open` because it does not have it.
    pub(super) fn misdirected_address(&self) -> Option<Gid> {
        if !self.is_misdirected || self.phase != ChannelPhase::Opening {
            return None;
        }
        self.expected_address
    }

    /// Records that the service has accepted the channel.
    pub(super) fn accept(&mut self) {
        // The channel may have started to close during the service's callback.
        if self.phase == ChannelPhase::Offered {
            self.phase = ChannelPhase::Open;
        }
        self.accept_due = true;
    }

    /// Handles the peer's `Accept`. `window` is the window that this end has asked for.
    pub(super) fn handle_accept(
        &mut self,
        accept: &Accept,
        window: u32,
    ) -> Result<AcceptResult, Violation> {
        let from = accept.from.get();
        require(self.is_opener && from != 0, "acceptance of nothing")?;
        match self.phase {
            ChannelPhase::Opening => {}
            _ if from == self.remote_id => return Ok(AcceptResult::Repeated),
            _ => return Ok(AcceptResult::PeerForgot),
        }
        let is_in_range = (WINDOW_MIN..=window).contains(&accept.window.get());
        require(is_in_range, "window out of range")?;
        self.phase = ChannelPhase::Open;
        self.remote_id = from;
        self.open_due = false;
        Ok(AcceptResult::Opened)
    }

    /// Records that a chunk has arrived. Returns whether it is the first proof that the peer's end
    /// is open.
    pub(super) fn confirm_peer_open(&mut self) -> bool {
        self.is_open() && !replace(&mut self.is_peer_open, true)
    }

    /// Enters [`ChannelPhase::Closing`], with `reason` as the status of the `Close`. Returns
    /// false if the channel was already closing or gone.
    pub(super) fn start_close(&mut self, reason: Error) -> bool {
        if self.phase >= ChannelPhase::Closing {
            return false;
        }
        // Until the peer has answered, there is no ID to send a `Close` to.
        self.phase = if self.phase == ChannelPhase::Opening && self.remote_id == 0 {
            ChannelPhase::Gone
        } else {
            ChannelPhase::Closing
        };
        self.close_reason = Some(reason);
        self.open_due = false;
        self.close_due = true;
        true
    }

    /// Stops waiting for the peer's part of the close handshake.
    pub(super) fn set_gone(&mut self) {
        self.phase = ChannelPhase::Gone;
    }

    /// Inspects the peer's `Close`, and returns whether the chunk ends the channel. `rest` is the
    /// part of the chunk after its fixed members.
    pub(super) fn screen_close(&mut self, close: &Close, rest: &[u8]) -> bool {
        if self.phase != ChannelPhase::Opening {
            // Ignore the refusal of a copy of an `Open` that was accepted on another lane.
            return !(self.is_opener && close.from == 0 && close.flags.get() & SEEN != 0);
        }
        // The host will try the expected address in another session.
        if self.expected_address.is_some() && close.status.get() == Error::Moved.code() {
            self.is_misdirected = true;
            return false;
        }
        self.remote_id = close.from.get();
        if close.status.get() == Error::Denied.code() {
            let refusal = Refusal::read_from_prefix(rest);
            self.refusal = refusal.map_or(0, |(refusal, _)| refusal.reason.get());
        }
        true
    }

    /// Answers the peer's `Close`, or ends the handshake. Call after [`Self::start_close`].
    pub(super) fn answer_close(&mut self, close: &Close) {
        if close.flags.get() & SEEN == 0 {
            self.close_due = true;
        } else {
            self.phase = ChannelPhase::Gone;
        }
    }

    /// Counts a tick. Returns whether the close handshake has timed out.
    pub(super) fn tick(&mut self) -> bool {
        if self.phase != ChannelPhase::Closing {
            return false;
        }
        self.closing_ticks += 1;
        self.closing_ticks > PEER_RESPONSE_TICKS
    }

    /// Schedules the `Open` or `Accept` again, since it may have been lost with its queue.
    /// `is_accepted` says whether the service has accepted the channel.
    pub(super) fn retransmit_handshake(&mut self, is_accepted: bool) {
        self.open_due = self.phase == ChannelPhase::Opening;
        self.accept_due = !self.is_opener && is_accepted;
    }

    /// Schedules the `Close` again, if the channel is closing.
    pub(super) fn retransmit_close(&mut self) {
        self.close_due = self.phase == ChannelPhase::Closing;
    }

    pub(super) fn is_open_due(&self) -> bool {
        self.open_due
    }

    pub(super) fn is_accept_due(&self) -> bool {
        self.accept_due
    }

    pub(super) fn is_close_due(&self) -> bool {
        self.close_due && self.phase == ChannelPhase::Closing
    }

    pub(super) fn transmit_open(
        &mut self,
        config: &ChannelConfig,
        data: &[u8],
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        let flags = (u32::from(config.reserve) * RESERVE)
            | (u32::from(!data.is_empty()) * HAS_DATA)
            | (u32::from(self.is_watch) * WATCH);
        let open = Open {
            window: config.window.into(),
            flags: flags.into(),
            service: config.service.0,
        };
        let before_data = OpenData {
            address: self.expected_address.unwrap_or_default().0,
            len: (data.len() as u32).into(),
            reserved: 0.into(),
        };
        let head = match &self.expected_address {
            _ if !data.is_empty() => before_data.as_bytes(),
            Some(address) => &address.0,
            None => &[],
        };
        let len = head.len() + data.len().next_multiple_of(ALIGN);
        let room = frame.put_with(self.local_id, &open, len)?;
        let mut bytes = head.iter().chain(data).copied();
        room.fill_with(|| bytes.next().unwrap_or(0));
        self.open_due = false;
        Some(())
    }

    pub(super) fn transmit_accept(
        &mut self,
        config: &ChannelConfig,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        let accept = Accept {
            from: self.local_id.into(),
            window: config.window.into(),
            flags: (u32::from(config.reserve) * RESERVE).into(),
            reserved: 0.into(),
        };
        frame.put(self.remote_id, &accept)?;
        self.accept_due = false;
        Some(())
    }

    /// `taken` is the final offset up to which this end's client has taken records.
    pub(super) fn transmit_close(&mut self, taken: u64, frame: &mut FrameWriter<'_>) -> Option<()> {
        let close = Close {
            taken: taken.into(),
            from: self.local_id.into(),
            status: self.close_reason.unwrap_or(Error::Closed).code().into(),
            flags: (u16::from(self.has_peer_closed) * SEEN).into(),
        };
        let refusal = Refusal {
            reason: self.refusal.into(),
            reserved: 0.into(),
        };
        let has_reason = self.refusal != 0 && self.close_reason == Some(Error::Denied);
        let rest = if has_reason { refusal.as_bytes() } else { &[] };
        let room = frame.put_with(self.remote_id, &close, rest.len())?;
        room.copy_from_slice(rest);
        self.close_due = false;
        Some(())
    }
}
