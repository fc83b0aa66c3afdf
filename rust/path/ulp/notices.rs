// SPDX-License-Identifier: GPL-2.0

//! Passing the SA's notices on to ULPs.

use crate::{
    os::work::{new_work, Kick, Task, Work},
    path::{
        listeners::{NoticeListener, NoticesLost, PortNotice},
        service::Service,
    },
    rdma::{DeviceId, Gid},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// A notice, as a ULP gets it.
pub(crate) struct Notice {
    /// The device stays registered during the callback.
    pub(crate) device: DeviceId,
    pub(crate) port: u32,
    pub(crate) trap: u16,
    pub(crate) gid: Gid,
}

type NoticeCallback = KBox<dyn Fn(Result<&Notice, NoticesLost>) + Send + Sync>;

/// One ULP's subscription to the notices of all ports. The ULP owns it, and has to stop it.
#[pin_data]
pub(crate) struct Subscriber {
    service: Arc<Service>,
    callback: NoticeCallback,
    /// `None` once stopped.
    #[pin]
    listener: Mutex<Option<NoticeListener>>,
    #[pin]
    work: Work<Self>,
}

impl Subscriber {
    pub(crate) fn new(service: &Arc<Service>, callback: NoticeCallback) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            service: service.clone(),
            callback,
            listener <- new_mutex!(None),
            work <- new_work!(&service.shared().workqueue),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        // Under the lock, so that a run for the first notice finds the listener.
        let mut listener = this.listener.lock();
        *listener = Some(service.shared().listeners.listen_to_notices(this.clone())?);
        drop(listener);
        // While any ULP listens, the ports subscribe to every trap.
        service.kick();
        Ok(this)
    }

    /// Waits for the callback, unless that is the caller.
    pub(crate) fn stop(&self) {
        *self.listener.lock() = None;
        // The ports may now need fewer traps.
        self.service.kick();
        self.work.stop();
    }

    /// Drops a notice whose port has gone.
    fn deliver(&self, notice: &PortNotice) -> Option<()> {
        let port = self.service.view().port(notice.port)?.clone();
        let device = port.device.registered()?;
        (self.callback)(Ok(&Notice {
            device: device.id(),
            port: port.number,
            trap: notice.trap,
            gid: notice.gid,
        }));
        Some(())
    }
}

impl Task for Subscriber {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    /// Each run makes one callback, so that stopping takes effect between any two.
    fn run(this: &Arc<Self>) {
        let next = (*this.listener.lock()).as_mut().and_then(Iterator::next);
        match next {
            None => return,
            Some(Ok(notice)) => _ = this.deliver(&notice),
            Some(Err(lost)) => (this.callback)(Err(lost)),
        }
        this.kick();
    }
}
