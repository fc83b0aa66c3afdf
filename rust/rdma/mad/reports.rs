// SPDX-License-Identifier: GPL-2.0

//! The SA's Reports.

use super::{post, release, Envelope, Handlers, RawAgent};
use crate::{bindings, proto::path::sa::Mad, rdma::Registered};
use core::ptr;
use kernel::prelude::*;

pub(crate) trait ReportHandler: Send + Sync {
    /// Takes a Report from `lid`, and gives the response to it, if any. It must not wait for
    /// anything that drops a MAD agent.
    fn report(&self, lid: u16, mad: &Mad) -> Option<Mad>;
}

/// Owns the Reports of one port.
///
/// # Invariants
///
/// The agent's context is `handler`, which is dropped after it.
pub(crate) struct ReportAgent<H> {
    _agent: RawAgent,
    _handler: Pin<KBox<H>>,
}

impl<H: ReportHandler> ReportAgent<H> {
    /// Fails with `EINVAL` if another agent owns them.
    pub(crate) fn new(device: &Registered<'_>, port: u32, handler: H) -> Result<Self> {
        let handler = Pin::from(KBox::new(handler, GFP_KERNEL)?);
        let context = ptr::from_ref::<H>(&handler).cast();
        let mut methods = bindings::ib_mad_reg_req {
            mgmt_class: bindings::IB_MGMT_CLASS_SUBN_ADM as u8,
            mgmt_class_version: bindings::IB_SA_CLASS_VERSION as u8,
            ..Default::default()
        };
        methods.method_mask[0] = 1 << bindings::IB_MGMT_METHOD_REPORT;
        let handlers: Handlers = (Some(Self::on_sent), Some(Self::on_report));
        // INVARIANT: The agent is made with this context.
        Ok(Self {
            // SAFETY: `Self` drops the context after the agent.
            _agent: unsafe {
                RawAgent::new(device, port, Some(&mut methods), false, handlers, context)
            }?,
            _handler: handler,
        })
    }

    /// # Safety
    ///
    /// Only for the MAD layer to call, for the agent of a `Self`.
    unsafe extern "C" fn on_report(
        agent: *mut bindings::ib_mad_agent,
        _request: *mut bindings::ib_mad_send_buf,
        completion: *mut bindings::ib_mad_recv_wc,
    ) {
        // SAFETY: By the invariant. The completion is ours, and its buffer holds at least a MAD.
        let (handler, buffer, wc) = unsafe {
            (
                &*(*agent).context.cast::<H>(),
                &(*completion).recv_buf,
                &*(*completion).wc,
            )
        };
        // SAFETY: As above.
        let report = unsafe { &*buffer.__bindgen_anon_1.mad.cast() };
        if let Some(response) = handler.report(wc.slid as u16, report) {
            let envelope = Envelope {
                // SAFETY: The agent is registered while its handler runs, in process context.
                handle: unsafe {
                    bindings::ib_create_ah_from_wc(
                        (*(*agent).qp).pd,
                        wc,
                        buffer.grh,
                        (*agent).port_num.into(),
                    )
                },
                qpn: wc.src_qp,
                pkey_index: wc.pkey_index,
                timeout_ms: 0,
                retries: 0,
                context: 0,
            };
            // SAFETY: The agent's send handler is `on_sent`, and the handle is new.
            // An SA that gets no response sends the Report again.
            let _ = unsafe { post(agent, envelope, &response) };
        }
        // SAFETY: A receive handler owns the completion, and nothing borrows it any more.
        unsafe { bindings::ib_free_recv_mad(completion) };
    }

    /// # Safety
    ///
    /// As for [`Self::on_report`].
    unsafe extern "C" fn on_sent(
        _agent: *mut bindings::ib_mad_agent,
        completion: *mut bindings::ib_mad_send_wc,
    ) {
        // SAFETY: This is the send handler, and the completion is valid during the call.
        unsafe { release((*completion).send_buf) };
    }
}
