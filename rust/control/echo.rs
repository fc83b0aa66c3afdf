// SPDX-License-Identifier: GPL-2.0

//! The service that answers `ferry ping`.

use super::{bench, Control};
use crate::{
    bindings,
    msg::{self, Acceptor, Buffer, Channel, Config, Handler, Home, Incoming, Name},
    os::{
        net::{Net, NetId},
        work::{new_work, Kick, Task, Work},
    },
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// A client of Ferry's own, in the default node of a namespace. Dropping it unregisters.
pub(super) struct OwnClient {
    service: Arc<msg::Service>,
    pub(super) client: Arc<msg::Client>,
}

impl OwnClient {
    pub(super) fn new(service: &Arc<msg::Service>, name: &[u8], net: &Net) -> Result<Self> {
        Ok(Self {
            client: service.register(
                Name::new(name).ok_or(EINVAL)?,
                Home::Net(net.clone()),
                Default::default(),
            )?,
            service: service.clone(),
        })
    }
}

impl Drop for OwnClient {
    fn drop(&mut self) {
        self.service.unregister(&self.client);
    }
}

pub(super) fn config() -> Result<Config> {
    let service = Name::new(b"ferry.echo").ok_or(EINVAL)?;
    Ok(Config::new(service, bindings::FERRY_WINDOW_DEFAULT, 1))
}

/// How often to look whether a namespace that answers pings has been deleted.
const EXIT_POLL_MS: u64 = 1000;

/// Turns `echo` off in a namespace that has been deleted, and that its listener would keep for ever.
/// The kernel has no event for that.
#[pin_data]
struct ExitWatch {
    control: Arc<Control>,
    net: Net,
    #[pin]
    work: Work<Self>,
}

impl Task for ExitWatch {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        match this.net.is_deleted() {
            // This fails only once the module is being unloaded, which ends every echo.
            true => _ = this.control.set_echo(&this.net, false),
            false => this.kick_in(EXIT_POLL_MS),
        }
    }
}

pub(super) struct Echo(OwnClient, Option<Arc<ExitWatch>>);

impl Drop for Echo {
    fn drop(&mut self) {
        self.1.iter().for_each(|watch| watch.work.stop());
    }
}

impl Echo {
    fn is_in(&self, net: NetId) -> bool {
        self.0.client.node.net.id() == net
    }
}

struct Mirror;

impl Acceptor for Mirror {
    fn handler(&self) -> Result<KBox<dyn Handler>> {
        Ok(KBox::new(Self, GFP_KERNEL)?)
    }
}

impl Handler for Mirror {
    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        _: &Incoming,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        // A full window stalls the channel until it is writable.
        channel.send(data)
    }

    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, _: Error) {
        channel.close();
    }
}

impl Control {
    pub(super) fn has_echo(&self, net: NetId) -> bool {
        self.clients
            .lock()
            .iter()
            .flat_map(|it| &it.echoes)
            .any(|echo| echo.is_in(net))
    }

    fn watch_exit(self: &Arc<Self>, net: &Net) -> Result<Arc<ExitWatch>> {
        let queue = (*self.backlog.lock()).as_ref().ok_or(ENODEV)?.host.clone();
        let init = pin_init!(ExitWatch { control: self.clone(), net: net.clone(), work <- new_work!(&queue) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn set_echo(self: &Arc<Self>, net: &Net, on: bool) -> Result {
        let watch = (on && !net.is_initial())
            .then(|| self.watch_exit(net))
            .transpose()?;
        let mut clients = self.clients.lock();
        let echoes = &mut (*clients).as_mut().ok_or(ENODEV)?.echoes;
        match (echoes.iter().position(|echo| echo.is_in(net.id())), on) {
            (Some(position), false) => {
                let _echo = echoes.remove(position);
                drop(clients);
            }
            (None, true) => {
                let own = OwnClient::new(&self.messages, b"ferry.echo", net)?;
                own.client
                    .listen(config()?, KBox::new(Mirror, GFP_KERNEL)?)?;
                let sink = KBox::new(self.sink.clone(), GFP_KERNEL)?;
                own.client.listen(bench::config()?, sink)?;
                echoes.push(Echo(own, watch.clone()), GFP_KERNEL)?;
                watch.iter().for_each(Kick::kick);
            }
            _ => {}
        }
        Ok(())
    }
}
