// SPDX-License-Identifier: GPL-2.0

//! Reading netlink attributes from bytes, with no `unsafe` and no trust in their lengths.

const HEADER_LEN: usize = 4;
/// `NLA_TYPE_MASK`, which removes the flags for nesting and byte order from a type.
const TYPE_MASK: u16 = 0x3fff;

/// A sequence of attributes. As an iterator, it yields the type and the payload of each attribute,
/// and ends at the first attribute that is malformed.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The payload of the last attribute of this type. The kernel's own parser also keeps the last.
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all(kind).last()
    }

    /// The payloads of all attributes of this type.
    pub fn all(self, kind: u16) -> impl Iterator<Item = &'a [u8]> {
        self.filter_map(move |(found, payload)| (found == kind).then_some(payload))
    }

    /// The `T` at the start of the attribute's payload, or `None` if the payload is too short.
    pub fn value<T: zerocopy::FromBytes>(self, kind: u16) -> Option<T> {
        let (value, _) = T::read_from_prefix(self.bytes(kind)?).ok()?;
        Some(value)
    }

    /// The value of an `NLA_UINT` attribute, which has 4 or 8 bytes.
    pub fn uint(self, kind: u16) -> Option<u64> {
        let narrow = || self.value::<u32>(kind).map(u64::from);
        self.value(kind).or_else(narrow)
    }

    /// The value of a string attribute, without its NUL.
    pub fn text(self, kind: u16) -> Option<&'a [u8]> {
        self.bytes(kind)?.split(|&byte| byte == 0).next()
    }

    /// Whether there is an attribute of this type.
    pub fn has(self, kind: u16) -> bool {
        self.bytes(kind).is_some()
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let &[a, b, c, d] = self.0.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let payload = self.0.get(HEADER_LEN..len)?;
        self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & TYPE_MASK, payload))
    }
}
