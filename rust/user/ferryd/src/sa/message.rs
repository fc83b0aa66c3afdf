// SPDX-License-Identifier: GPL-2.0

//! Requests to the SA, and its replies (InfiniBand Architecture, volume 1, section 15.2.1).

use ferry_netlink::{Errno, Error, Gid, Hints, PathRecord, Result};

use super::records::{ClassPortInfo, Record};

pub const MAD_BYTES: usize = 256;
const HEADER_BYTES: usize = 56;

/// The base version, the management class and the class version of every MAD here.
const VERSIONS: [u8; 3] = [1, 0x03, 2];
const METHOD_AT: usize = 3;
const STATUS_AT: usize = 4;
const TRANSACTION: std::ops::Range<usize> = 8..16;
const ATTRIBUTE_AT: usize = 16;
const MODIFIER_AT: usize = 20;
const KEY_AT: usize = 36;
/// AttributeOffset: the distance between the records of a table, in units of 8 bytes.
const STRIDE_AT: usize = 44;
const MASK_AT: usize = 48;

const GET: u8 = 0x01;
const GET_TABLE: u8 = 0x12;
const RESPONSE: u8 = 0x80;

/// The bits of a PathRecord's component mask for the GID and the LID of each end.
const PATH_DEST: u64 = (1 << 2) | (1 << 4);
const PATH_SOURCE: u64 = (1 << 3) | (1 << 5);

const BUSY: u16 = 0x0001;
const NO_RESOURCES: u16 = 0x0100;
const NO_RECORDS: u16 = 0x0300;
const INVALID_GID: u16 = 0x0500;

/// The `N` bytes at `offset`, or zeros if `bytes` ends before them.
pub(super) fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    let rest = bytes.get(offset..).unwrap_or_default();
    rest.first_chunk().copied().unwrap_or([0; N])
}

/// A Get or a GetTable. It has no transaction ID, so equal questions make equal requests.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request([u8; MAD_BYTES]);

impl Request {
    fn new(method: u8, attribute: u16) -> Self {
        Self([0; MAD_BYTES])
            .put(0, &VERSIONS)
            .put(METHOD_AT, &[method])
            .put(ATTRIBUTE_AT, &attribute.to_be_bytes())
    }

    fn put(mut self, offset: usize, value: &[u8]) -> Self {
        self.0[offset..][..value.len()].copy_from_slice(value);
        self
    }

    /// Asks for the one record of its kind.
    pub fn get<R: Record>() -> Self {
        Self::new(GET, R::ATTRIBUTE)
    }

    /// Asks for all records of a kind.
    pub fn table<R: Record>() -> Self {
        Self::new(GET_TABLE, R::ATTRIBUTE)
    }

    /// Asks only for records that have `value` at `offset`. `components` are the field's bits in
    /// the component mask.
    pub(super) fn matching(self, components: u64, offset: usize, value: &[u8]) -> Self {
        let mask = self.mask() | components;
        self.put(MASK_AT, &mask.to_be_bytes())
            .put(HEADER_BYTES + offset, value)
    }

    /// Asks for the first path between two ports or, if one end is left open, for a table.
    pub fn paths(sgid: Option<Gid>, dgid: Option<Gid>, hints: &Hints) -> Self {
        let method = if sgid.and(dgid).is_some() {
            GET
        } else {
            GET_TABLE
        };
        let mut request = Self::new(method, PathRecord::ATTRIBUTE).matching(1 << 12, 49, &[1]);
        let components = [
            (
                0b11,
                0,
                hints.service_id.map(|id| id.to_be_bytes().to_vec()),
            ),
            (1 << 2, 8, dgid.map(|gid| gid.0.to_vec())),
            (1 << 3, 24, sgid.map(|gid| gid.0.to_vec())),
            (1 << 10, 48, hints.traffic_class.map(|class| vec![class])),
            (
                1 << 13,
                50,
                hints.pkey.map(|pkey| pkey.to_be_bytes().to_vec()),
            ),
            (
                1 << 14,
                52,
                hints
                    .qos_class
                    .map(|class| (class << 4).to_be_bytes().to_vec()),
            ),
        ];
        for (bits, offset, value) in components {
            if let Some(value) = value {
                request = request.matching(bits, offset, &value);
            }
        }
        request
    }

    /// Makes the request a trusted one.
    pub fn with_key(self, key: u64) -> Self {
        self.put(KEY_AT, &key.to_be_bytes())
    }

    /// Takes the question out of a MAD that a client has built. Fails unless it only reads.
    pub fn from_client(mad: &[u8; MAD_BYTES]) -> Result<Self> {
        if !mad.starts_with(&VERSIONS) || ![GET, GET_TABLE].contains(&mad[METHOD_AT]) {
            let cause = "ferryd passes on only the SA's Get and GetTable";
            return Err(Error::new(Errno::EPERM, cause));
        }
        let attribute = u16::from_be_bytes(field(mad, ATTRIBUTE_AT));
        Ok(Self::new(mad[METHOD_AT], attribute)
            .put(MODIFIER_AT, &field::<4>(mad, MODIFIER_AT))
            .put(KEY_AT, &field::<8>(mad, KEY_AT))
            .put(MASK_AT, &mad[MASK_AT..]))
    }

    pub fn is_for<R: Record>(&self) -> bool {
        self.attribute() == R::ATTRIBUTE
    }

    pub fn attribute(&self) -> u16 {
        u16::from_be_bytes(field(&self.0, ATTRIBUTE_AT))
    }

    pub fn is_table(&self) -> bool {
        self.0[METHOD_AT] == GET_TABLE
    }

    pub fn is_trusted(&self) -> bool {
        field(&self.0, KEY_AT) != [0; 8]
    }

    /// Whether the request is for paths, and names neither end by GID or by LID. The SA's work for
    /// that is quadratic in the size of the fabric.
    pub fn is_for_all_paths(&self) -> bool {
        self.is_for::<PathRecord>() && self.mask() & (PATH_SOURCE | PATH_DEST) == 0
    }

    /// Whether the SA can answer without going through all its ports. Even a Get makes it do that.
    pub fn is_cheap(&self) -> bool {
        let has_both_ends = self.mask() & PATH_SOURCE != 0 && self.mask() & PATH_DEST != 0;
        self.is_for::<ClassPortInfo>() || (self.is_for::<PathRecord>() && has_both_ends)
    }

    fn mask(&self) -> u64 {
        u64::from_be_bytes(field(&self.0, MASK_AT))
    }

    pub(super) fn to_mad(&self, transaction: u64) -> [u8; MAD_BYTES] {
        self.clone()
            .put(TRANSACTION.start, &transaction.to_be_bytes())
            .0
    }
}

/// A reply as umad delivers it: one header, and the data of all its segments.
#[derive(Debug)]
pub struct Reply(Vec<u8>);

impl Reply {
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() < HEADER_BYTES {
            return Err(Error::new(Errno::EBADMSG, "the SA's reply is cut short"));
        }
        Ok(Self(bytes))
    }

    fn status(&self) -> u16 {
        u16::from_be_bytes(field(&self.0, STATUS_AT))
    }

    /// Whether the same request may get a better reply in a moment.
    pub fn is_busy(&self) -> bool {
        self.status() & BUSY != 0 || self.status() == NO_RESOURCES
    }

    /// The bytes of each record.
    fn slices(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let data = &self.0[HEADER_BYTES..];
        let stride = match self.0[METHOD_AT] & !RESPONSE {
            _ if self.status() != 0 => 0,
            GET => data.len(),
            _ => usize::from(u16::from_be_bytes(field(&self.0, STRIDE_AT))) * 8,
        };
        let records = if stride == 0 { &[] } else { data };
        records.chunks_exact(stride.max(1))
    }

    pub fn count(&self) -> usize {
        self.slices().len()
    }

    /// Fails with EBUSY or EIO if the SA has not looked for the records.
    pub fn records<R: Record>(&self) -> Result<Vec<R>> {
        if self.is_busy() {
            return Err(Error::new(Errno::EBUSY, "the SA is busy"));
        }
        let (status, name) = (self.status(), R::NAME);
        if ![0, NO_RECORDS, INVALID_GID].contains(&status) {
            let cause = format!("the SA refused a query for {name} with status {status:#06x}");
            return Err(Error::new(Errno::EIO, cause));
        }
        let malformed = || Error::new(Errno::EBADMSG, format!("the SA's {name} is too short"));
        let parse = |bytes: &[u8]| (bytes.len() >= R::BYTES).then(|| R::parse(bytes));
        self.slices()
            .map(|bytes| parse(bytes).ok_or_else(malformed))
            .collect()
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The reply in three parts, with the transaction ID of the client's own `mad`.
    pub fn for_client<'a>(&'a self, mad: &'a [u8; MAD_BYTES]) -> [&'a [u8]; 3] {
        [
            &self.0[..TRANSACTION.start],
            &mad[TRANSACTION],
            &self.0[TRANSACTION.end..],
        ]
    }
}
