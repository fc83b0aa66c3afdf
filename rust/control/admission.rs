// SPDX-License-Identifier: GPL-2.0

//! The commands that show and change which peers are admitted, and that load the cluster keys.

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

/// Parses all attributes of one kind, each of which is a rule.
fn read_rules<T>(
    request: &Request<'_>,
    kind: u32,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Result<KVec<T>> {
    let mut rules = KVec::new();
    for bytes in request.attributes.all(kind as u16) {
        if rules.len() == RULES_MAX {
            return Err(request.refuse(E2BIG, c"there are at most 64 prefixes and 64 partitions"));
        }
        let malformed = || request.refuse(EINVAL, c"a prefix has at most 128 bits");
        rules.push(parse(bytes).ok_or_else(malformed)?, GFP_KERNEL)?;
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
        let parse_pkey = |bytes: &[u8]| bytes.first_chunk().copied().map(u16::from_ne_bytes);
        let prefixes = read_rules(request, c::FERRY_A_ADMISSION_PREFIX, AddressPrefix::decode)?;
        let partitions = read_rules(request, c::FERRY_A_ADMISSION_PKEY, parse_pkey)?;
        self.messages.change_policy(|policy| {
            policy.prefixes = prefixes;
            policy.partitions = partitions;
            Ok(())
        })
    }

    pub(crate) fn change_keys(&self, request: &Request<'_>) -> Result {
        let keys = request.attributes.all(c::FERRY_A_ADMISSION_KEY as u16);
        let keys = keys.filter_map(|bytes| bytes.first_chunk());
        let changed = self.messages.change_policy(|policy| policy.set_keys(keys));
        changed.map_err(|error| request.explain(error, &[(E2BIG, c"there are at most two keys")]))
    }
}
