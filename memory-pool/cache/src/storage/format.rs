//! Version 1 of the store's header and index records. `docs/cache.md` is the specification, and
//! every later release must read what this one writes.

use memory_core_handles::ErrorKind;
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_64;

use crate::layout::Shape;
use crate::state::Link;

const MAGIC: &[u8; 8] = b"KVPREFIX";
const VERSION: u32 = 1;
pub(super) const HEADER: usize = 64;
pub(super) const RECORD: usize = 64;
/// Both end with a checksum of the bytes before it.
const CHECKED: usize = 56;

fn field<const N: usize>(bytes: &[u8; 64], at: usize) -> [u8; N] {
    std::array::from_fn(|offset| bytes[at + offset])
}

fn seal(fields: &[&[u8]], seed: u64) -> [u8; 64] {
    let mut bytes = [0; 64];
    bytes[..CHECKED].copy_from_slice(&fields.concat());
    let checksum = checksum(&bytes, seed);
    bytes[CHECKED..].copy_from_slice(&checksum);
    bytes
}

fn checksum(bytes: &[u8; 64], seed: u64) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(seed, &bytes[..CHECKED]).to_le_bytes()
}

pub(super) struct Header(pub(super) [u8; HEADER]);

impl Header {
    pub(super) fn new(shape: Shape, fingerprint: &[u8]) -> Self {
        let fields: [&[u8]; 5] = [
            MAGIC,
            &VERSION.to_le_bytes(),
            &(shape.layers as u32).to_le_bytes(),
            &(shape.layer_size as u64).to_le_bytes(),
            &Sha256::digest(fingerprint),
        ];
        Self(seal(&fields, 0))
    }

    /// Says why a store whose header is `found` cannot be used in place of one with this header.
    pub(super) fn check(&self, found: &[u8]) -> Result<(), (ErrorKind, String)> {
        let version = found.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
        if let Some(version) = version.map(|bytes| u32::from_le_bytes(*bytes))
            && version > VERSION
        {
            let detail = format!("has format {version}, and this release reads up to {VERSION}");
            return Err((ErrorKind::Unsupported, detail));
        }
        let intact = <&[u8; HEADER]>::try_from(found).ok();
        let Some(found) = intact.filter(|it| field(it, CHECKED) == checksum(it, 0)) else {
            let detail = "has a damaged header; delete the folder to start again";
            return Err((ErrorKind::Corrupt, detail.into()));
        };
        if found[24..CHECKED] != self.0[24..CHECKED] {
            let detail = "was written with another fingerprint; give each model its own folder";
            return Err((ErrorKind::InvalidInput, detail.into()));
        }
        if *found != self.0 {
            let layers = u32::from_le_bytes(field(found, 12));
            let size = u64::from_le_bytes(field(found, 16));
            let detail = format!("has blocks of another shape: {layers} layers of {size} bytes");
            return Err((ErrorKind::InvalidInput, detail));
        }
        Ok(())
    }

    /// Ties a record to its slot and to this header, so that another store's index is worthless.
    pub(super) fn seed(&self, slot: u32) -> u64 {
        u64::from_le_bytes(field(&self.0, CHECKED)) ^ u64::from(slot)
    }
}

/// What the index says of one slot.
pub(super) struct Record {
    pub(super) link: Link,
    /// Rises with each block that is written.
    pub(super) sequence: u64,
    /// Of the block's bytes.
    pub(super) checksum: u64,
}

impl Record {
    pub(super) fn encode(&self, seed: u64) -> [u8; RECORD] {
        let fields: [&[u8]; 6] = [
            &self.link.key.to_le_bytes(),
            &self.link.parent.to_le_bytes(),
            &self.link.depth.to_le_bytes(),
            &[0; 4],
            &self.sequence.to_le_bytes(),
            &self.checksum.to_le_bytes(),
        ];
        seal(&fields, seed)
    }

    /// `None` for an empty slot or a damaged record.
    pub(super) fn decode(bytes: &[u8; RECORD], seed: u64) -> Option<Self> {
        (field(bytes, CHECKED) == checksum(bytes, seed)).then(|| Self {
            link: Link {
                key: u128::from_le_bytes(field(bytes, 0)),
                parent: u128::from_le_bytes(field(bytes, 16)),
                depth: u32::from_le_bytes(field(bytes, 32)),
            },
            sequence: u64::from_le_bytes(field(bytes, 40)),
            checksum: u64::from_le_bytes(field(bytes, 48)),
        })
    }
}
