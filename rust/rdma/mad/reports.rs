// SPDX-License-Identifier: GPL-2.0

//! Receiving and answering the SA's Report MADs, which carry its notices.

use super::{post, release, RawAgent, SendParams};
use crate::{bindings, proto::path::sa::Mad, rdma::Registered};
use core::ptr;
use kernel::prelude::*;

/// What a [`ReportAgent`] calls, on the MAD layer's workqueue for the port.
pub(crate) trait ReportHandler: Send + Sync {
    /// Handles a Report from `lid`, and returns the response to send, if any.
    ///
    /// This must not wait for anything that drops a MAD agent, because unregistering an agent
    /// flushes the workqueue on which this runs.
    fn report(&self, lid: u16, mad: &Mad) -> Option<Mad>;
}

/// The agent that receives a port's Reports. The MAD layer allows only one on each port.
///
/// # Invariants
///
/// The agent's context points to `_handler`, which is dropped after the agent.
pub(crate) struct ReportAgent<H> {
    _agent: RawAgent,
    _handler: Pin<KBox<H>>,
}

impl<H: ReportHandler> ReportAgent<H> {
    /// Fails with `EINVAL` if another agent already receives the port's Reports.
    pub(crate) fn new(device: &Registered<'_>, port: u32, handler: H) -> Result<Self> {
        let handler = Pin::from(KBox::new(handler, GFP_KERNEL)?);
        let context = ptr::from_ref::<H>(&handler).cast();
        let mut methods = bindings::ib_mad_reg_req {
            mgmt_class: bindings::IB_MGMT_CLASS_SUBN_ADM as u8,
            mgmt_class_version: bindings::IB_SA_CLASS_VERSION as u8,
            ..Default::default()
        };
        methods.method_mask[0] = 1 << bindings::IB_MGMT_METHOD_REPORT;
        // INVARIANT: The agent is made with this context.
        Ok(Self {
            // SAFETY: Both handlers expect an `H` as the context. The `H` is pinned, and the order
            // of the fields drops it after the agent.
            _agent: unsafe {
                RawAgent::new(
                    device,
                    port,
                    Some(&mut methods),
                    false,
                    Some(Self::on_sent),
                    Some(Self::on_report),
                    context,
                )
            }?,
            _handler: handler,
        })
    }

    /// # Safety
    ///
    /// Only the MAD layer may call this, as the receive handler of a `ReportAgent<H>`.
    unsafe extern "C" fn on_report(
        agent: *mut bindings::ib_mad_agent,
        _request: *mut bindings::ib_mad_send_buf,
        completion: *mut bindings::ib_mad_recv_wc,
    ) {
        // SAFETY: By the type invariant the context is an `H`, which outlives the agent's handlers.
        // The receive handler owns `completion`, whose `wc` is valid during the call.
        let (handler, buffer, wc) = unsafe {
            (
                &*(*agent).context.cast::<H>(),
                &(*completion).recv_buf,
                &*(*completion).wc,
            )
        };
        // SAFETY: A receive buffer holds at least the 256 bytes of a `Mad`, and is freed only
        // below.
        let report = unsafe { &*buffer.__bindgen_anon_1.mad.cast() };
        if let Some(response) = handler.report(wc.slid as u16, report) {
            let params = SendParams {
                // SAFETY: The agent, and so its queue pair and protection domain, are valid while
                // its handler runs. `wc` and the GRH are those of the Report. The handler runs in
                // process context, as the call needs.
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
            // A failure is ignored, because an SA that gets no response sends the Report again.
            // SAFETY: The agent is registered, and its send handler calls `release`. The address
            // handle was just made in the agent's protection domain.
            let _ = unsafe { post(agent, params, &response) };
        }
        // SAFETY: A receive handler owns the completion, and nothing borrows it any more.
        unsafe { bindings::ib_free_recv_mad(completion) };
    }

    /// # Safety
    ///
    /// Only the MAD layer may call this, as the send handler of a `ReportAgent<H>`.
    unsafe extern "C" fn on_sent(
        _agent: *mut bindings::ib_mad_agent,
        completion: *mut bindings::ib_mad_send_wc,
    ) {
        // SAFETY: `completion` is valid during the call. Its buffer is from `post`, and the MAD
        // layer calls the send handler once, when it has finished with the buffer.
        unsafe { release((*completion).send_buf) };
    }
}
