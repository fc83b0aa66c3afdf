// SPDX-License-Identifier: GPL-2.0

//! The rules of admission, and the cluster keys.

use super::Control;
use crate::{
    bindings as c,
    os::genetlink::Request,
    proto::msg::{
        admission::{AddressPrefix, RULES_MAX},
        proof::Bytes32,
    },
};
use kernel::prelude::*;

static_assert!(RULES_MAX == c::FERRY_RULES_MAX as usize);
static_assert!(size_of::<Bytes32>() == c::FERRY_KEY_SIZE as usize);

fn rules<T>(
    request: &Request<'_>,
    kind: u32,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Result<KVec<T>> {
    let mut rules = KVec::new();
    for bytes in request.attributes.all(kind as u16) {
        if rules.len() == RULES_MAX {
            return Err(request.refuse(E2BIG, c"there are at most 64 prefixes and 64 partitions"));
        }
        let rule =
            parse(bytes).ok_or_else(|| request.refuse(EINVAL, c"a prefix has at most 128 bits"));
        rules.push(rule?, GFP_KERNEL)?;
    }
    Ok(rules)
}

impl Control {
    pub(crate) fn show_admission(&self, request: &Request<'_>) -> Result {
        request.reply(|message| {
            let policy = self.messages.policy();
            for prefix in &policy.prefixes {
                message.put(c::FERRY_A_ADMISSION_PREFIX, &prefix.encode())?;
            }
            for pkey in &policy.partitions {
                message.put(c::FERRY_A_ADMISSION_PKEY, pkey)?;
            }
            message.put(c::FERRY_A_ADMISSION_KEYS, &(policy.key_count() as u32))?;
            message.put_flag(c::FERRY_A_ADMISSION_KEY_REQUIRED, policy.requires_key)
        })
    }

    pub(crate) fn change_admission(&self, request: &Request<'_>) -> Result {
        let pkey = |bytes: &[u8]| bytes.first_chunk().copied().map(u16::from_ne_bytes);
        let prefixes = rules(request, c::FERRY_A_ADMISSION_PREFIX, AddressPrefix::decode)?;
        let partitions = rules(request, c::FERRY_A_ADMISSION_PKEY, pkey)?;
        self.messages.change_policy(|policy| {
            (policy.prefixes, policy.partitions) = (prefixes, partitions);
            Ok(())
        })
    }

    pub(crate) fn change_keys(&self, request: &Request<'_>) -> Result {
        let keys = request.attributes.all(c::FERRY_A_ADMISSION_KEY as u16);
        let keys = keys.filter_map(|bytes| bytes.first_chunk());
        let changed = self.messages.change_policy(|policy| policy.set_keys(keys));
        changed.map_err(|error| match error == E2BIG {
            true => request.refuse(error, c"there are at most two keys"),
            false => error,
        })
    }
}
