// SPDX-License-Identifier: GPL-2.0

//! Admission: the rules and keys that decide which peers may have a lane with this machine.

use serde::Serialize;

use crate::{uapi::*, Attributes, Client, Prefix, Result};

/// A cluster key.
pub type Key = [u8; FERRY_KEY_SIZE];

/// The addresses and partitions that peers may have. An empty list limits nothing.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rules {
    pub prefixes: Vec<Prefix>,
    pub pkeys: Vec<u16>,
}

/// The machine's admission policy, as the module reports it.
#[derive(Clone, Debug, Serialize)]
pub struct Admission {
    #[serde(flatten)]
    pub rules: Rules,
    /// How many cluster keys are loaded.
    pub keys: u32,
    pub key_required: bool,
}

impl Client {
    pub fn admission(&mut self) -> Result<Admission> {
        let reply = self.call(FERRY_CMD_ADMISSION_GET, &Attributes::new())?;
        Ok(Admission {
            rules: Rules {
                prefixes: reply.all(FERRY_A_ADMISSION_PREFIX)?,
                pkeys: reply.all(FERRY_A_ADMISSION_PKEY)?,
            },
            keys: reply.get_or_default(FERRY_A_ADMISSION_KEYS)?,
            key_required: reply.flag(FERRY_A_ADMISSION_KEY_REQUIRED),
        })
    }

    /// Replaces the rules.
    pub fn set_rules(&mut self, rules: &Rules) -> Result<()> {
        let request = Attributes::new()
            .put_all(FERRY_A_ADMISSION_PREFIX, &rules.prefixes)
            .put_all(FERRY_A_ADMISSION_PKEY, &rules.pkeys);
        self.call(FERRY_CMD_ADMISSION_SET, &request).map(drop)
    }

    /// Replaces the keys.
    pub fn set_keys(&mut self, keys: &[Key]) -> Result<()> {
        let keys: Vec<_> = keys.iter().map(|key| key.to_vec()).collect();
        let request = Attributes::new().put_all(FERRY_A_ADMISSION_KEY, &keys);
        self.call(FERRY_CMD_KEY_SET, &request).map(drop)
    }
}
