// SPDX-License-Identifier: GPL-2.0

//! The options of `SOL_FERRY`.

use super::{Socket, Via};
use crate::os::{constants::*, OpenSocket};
use ferry::Dest;
use kernel::{
    fmt::Write,
    prelude::*,
    str::{CString, Formatter},
};

impl Socket {
    /// Calls `f` with the text that `FERRY_SO_PEER` was set to.
    pub(crate) fn with_peer_name<R>(&self, f: impl FnOnce(Option<&CStr>) -> R) -> R {
        f(self.peer_name.lock().as_deref())
    }

    pub(crate) fn set_option(&self, open: OpenSocket<'_>, option: u32, value: &[u8]) -> Result {
        if option != FERRY_SO_PEER {
            return Err(ENOPROTOOPT);
        }
        // C programs pass the NUL, and others do not.
        let text = value.strip_suffix(&[0]).unwrap_or(value);
        let text = core::str::from_utf8(text).map_err(|_| EINVAL)?;
        let name = CString::try_from_fmt(fmt!("{text}"))?;
        if !text.is_empty() {
            Dest::parse(&name)?;
        }
        let _control = self.control.lock();
        if self.connection().is_some() || !open.is_fresh() {
            return Err(EISCONN);
        }
        *self.peer_name.lock() = (!text.is_empty()).then_some(name);
        Ok(())
    }

    /// Returns the number of bytes that it has written to `out`.
    pub(crate) fn get_option(&self, option: u32, out: &mut [u8]) -> Result<usize> {
        match option {
            FERRY_SO_PEER => {
                let address = self
                    .connection()
                    .and_then(|connection| connection.fabric_address());
                let address = address.ok_or(ENOTCONN)?;
                let mut text = Formatter::new(out);
                text.write_fmt(fmt!("{address}\0"))?;
                Ok(text.bytes_written())
            }
            FERRY_SO_INFO => {
                let info = match self.via() {
                    Via::None => [FERRY_VIA_NONE, FERRY_REASON_NONE],
                    Via::Ferry => [FERRY_VIA_FERRY, FERRY_REASON_NONE],
                    Via::Both => [FERRY_VIA_BOTH, FERRY_REASON_NONE],
                    Via::Tcp(reason) => [FERRY_VIA_TCP, reason as u32],
                };
                info.write_to_prefix(out).map_err(|_| EINVAL)?;
                Ok(size_of_val(&info))
            }
            _ => Err(ENOPROTOOPT),
        }
    }
}
