//! What an agent's metadata says, read in order to tell whether NIXL can add it to what it knows.
//!
//! NIXL never drops a range that it has learnt of. If a peer frees memory and registers the same
//! addresses again, NIXL refuses the new metadata, or keeps both ranges and looks up the wrong one.

use std::collections::BTreeMap;

/// A plugin, a class of memory and a device.
type AddressSpace = (Vec<u8>, Vec<u8>, u64);

#[derive(Debug, Default)]
pub(super) struct Metadata {
    /// By plugin, how to reach the agent.
    endpoints: BTreeMap<Vec<u8>, Vec<u8>>,
    /// By start and end, the key that gives access to each range.
    ranges: BTreeMap<AddressSpace, BTreeMap<(u64, u64), Vec<u8>>>,
}

impl Metadata {
    /// The agent's name and the rest, if the bytes have the layout of NIXL's `nixlSerDes`.
    pub(super) fn parse(bytes: &[u8]) -> Option<(&str, Self)> {
        let mut fields = Fields(bytes.strip_prefix(b"nixlSerDes|")?);
        let name = str::from_utf8(fields.next("Agent")?).ok()?;
        let mut metadata = Self::default();
        for _ in 0..fields.count("Conns")? {
            let (plugin, endpoint) = (fields.next("t")?, fields.next("c")?);
            metadata.endpoints.insert(plugin.into(), endpoint.into());
        }
        fields.next("")?;
        for _ in 0..fields.count("nixlSecElms")? {
            let plugin = fields.next("bknd")?;
            fields.next("nixlDList")?;
            let class = fields.next("t")?;
            for _ in 0..fields.count("n")? {
                let mut range = Fields(fields.next("")?);
                let (start, size, device) = (range.word()?, range.word()?, range.word()?);
                let space = metadata.ranges.entry((plugin.into(), class.into(), device));
                (space.or_default()).insert((start, start.saturating_add(size)), range.0.into());
            }
        }
        Some((name, metadata))
    }

    /// Whether `newer` gives an endpoint or some addresses of this one another meaning.
    pub(super) fn is_contradicted_by(&self, newer: &Self) -> bool {
        let has_moved = newer.endpoints.iter().any(|(plugin, endpoint)| {
            (self.endpoints.get(plugin)).is_some_and(|old| old != endpoint)
        });
        has_moved
            || newer.ranges.iter().any(|(space, ranges)| {
                let Some(old) = self.ranges.get(space) else {
                    return false;
                };
                ranges
                    .iter()
                    .any(|(&(start, end), key)| match old.get(&(start, end)) {
                        Some(old_key) => old_key != key,
                        None => (old.range(..(end, 0)).next_back())
                            .is_some_and(|(old, _)| old.1 > start),
                    })
            })
    }

    pub(super) fn add(&mut self, newer: Self) {
        self.endpoints.extend(newer.endpoints);
        for (space, ranges) in newer.ranges {
            self.ranges.entry(space).or_default().extend(ranges);
        }
    }
}

/// Each field is a tag, a length, that many bytes and a `|`.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn next(&mut self, tag: &str) -> Option<&'a [u8]> {
        self.0 = self.0.strip_prefix(tag.as_bytes())?;
        let len = usize::try_from(self.word()?).ok()?;
        let (value, rest) = self.0.split_at_checked(len)?;
        self.0 = rest.strip_prefix(b"|")?;
        Some(value)
    }

    fn count(&mut self, tag: &str) -> Option<u64> {
        Fields(self.next(tag)?).word()
    }

    fn word(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_ne_bytes(*word))
    }
}

#[cfg(test)]
mod tests {
    use super::Metadata;

    /// Each range is a start, a size and a key.
    fn bytes(endpoint: &str, ranges: &[[u64; 3]]) -> Vec<u8> {
        let mut bytes = b"nixlSerDes|".to_vec();
        let mut field = |tag: &str, value: &[u8]| {
            bytes.extend([tag.as_bytes(), &value.len().to_ne_bytes(), value, b"|"].concat());
        };
        let one = 1u64.to_ne_bytes();
        field("Agent", b"peer");
        field("Conns", &one);
        field("t", b"UCX");
        field("c", endpoint.as_bytes());
        field("", b"MemSection");
        field("nixlSecElms", &one);
        field("bknd", b"UCX");
        field("nixlDList", b"nixlSDList");
        field("t", &[0; 4]);
        field("n", &ranges.len().to_ne_bytes());
        for &[start, size, key] in ranges {
            field("", &[start, size, 0, key].map(u64::to_ne_bytes).concat());
        }
        bytes
    }

    #[test]
    fn only_reused_addresses_and_another_endpoint_contradict() {
        let parse = |endpoint, ranges| Metadata::parse(&bytes(endpoint, ranges)).unwrap().1;
        let mut known = parse("here", &[[100, 50, 1]]);
        known.add(parse("here", &[[200, 50, 2]]));
        for (range, contradicts) in [
            ([100, 50, 1], false),
            ([150, 50, 9], false),
            ([0, 100, 9], false),
            ([100, 50, 9], true),
            ([100, 10, 1], true),
            ([249, 2, 9], true),
            ([0, 1000, 9], true),
        ] {
            let newer = Metadata::parse(&bytes("here", &[range])).unwrap().1;
            assert_eq!(known.is_contradicted_by(&newer), contradicts, "{range:?}");
        }
        assert!(known.is_contradicted_by(&parse("there", &[])));
    }

    #[test]
    fn metadata_that_is_cut_anywhere_is_not_read() {
        let whole = bytes("here", &[[100, 50, 1]]);
        assert!((0..whole.len()).all(|len| Metadata::parse(&whole[..len]).is_none()));
    }
}
