// SPDX-License-Identifier: GPL-2.0

//! The service that answers `ferry ping`.

use super::{bench, Control};
use crate::{
    bindings,
    msg::{self, Acceptor, Buffer, Channel, Config, Handler, Home, Incoming, Name},
    os::net::{Net, NetId},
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

pub(super) struct Echo(OwnClient);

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

    pub(super) fn set_echo(&self, net: &Net, on: bool) -> Result {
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
                echoes.push(Echo(own), GFP_KERNEL)?;
            }
            _ => {}
        }
        Ok(())
    }
}
