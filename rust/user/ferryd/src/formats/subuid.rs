// SPDX-License-Identifier: GPL-2.0

//! `/etc/subuid`: on each line an owner, the first of its subordinate user IDs, and their number.

use std::collections::{BTreeMap, HashMap};

use super::{Input, Problems};

pub const FILE: &str = "/etc/subuid";
const BYTES_MAX: u64 = 64 << 20;

/// Maps the first ID of each range to the range's last ID and its owner's representative: the first
/// ID of that owner's first range. Each `Setup` owns one map.
#[derive(Debug, Default)]
pub struct SubordinateIds(BTreeMap<u32, (u32, u32)>);

impl SubordinateIds {
    /// Skips wrong lines, as the programs that own the file do.
    pub fn read(input: Input) -> Result<Self, Problems> {
        let (mut ranges, mut owners) = (BTreeMap::new(), HashMap::new());
        input.lines(BYTES_MAX, |_, text| {
            if let Some((owner, first, last)) = parse_line(text) {
                let representative = *owners.entry(owner.to_owned()).or_insert(first);
                ranges.insert(first, (last, representative));
            }
            Ok(())
        })?;
        Ok(Self(ranges))
    }

    /// The ID that stands for all subordinate IDs of the same owner. An ID that is not subordinate
    /// stands for itself.
    pub fn representative(&self, uid: u32) -> u32 {
        match self.0.range(..=uid).next_back() {
            Some((_, &(last, representative))) if uid <= last => representative,
            _ => uid,
        }
    }
}

fn parse_line(text: &str) -> Option<(&str, u32, u32)> {
    let [owner, first, count] = text.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    // A range that began at 0 would give its IDs root's reserve.
    let first = first.parse().ok().filter(|&first: &u32| first != 0)?;
    let further = count.parse::<u32>().ok()?.checked_sub(1)?;
    Some((owner, first, first.saturating_add(further)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_ranges_of_an_owner_have_one_representative() {
        let text = b"ann:100000:65536\n1001:165536:10\nbroken\nann:4000000000:4000000000\n\
                     root:0:2000\nbob:300000:0";
        let ids = SubordinateIds::read(Input::from_bytes("subuid", text)).unwrap();
        let uids = [0, 1000, 165_535, 165_545, 165_546, 300_000, u32::MAX];
        let expected = [0, 1000, 100_000, 165_536, 165_546, 300_000, 100_000];
        assert_eq!(uids.map(|uid| ids.representative(uid)), expected);
    }
}
