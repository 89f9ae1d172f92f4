//! One request of a trace: a JSON object, of which only `hash_ids` matters.

use std::fmt;

use memory_pool_cache::KeyHasher;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

pub(super) struct Record(pub(super) Vec<BlockId>);

/// A whole number, in or out of quotes, or any other text, such as a digest.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum BlockId {
    Unsigned(u64),
    Negative(i64),
    Text(Box<str>),
}

impl BlockId {
    /// Its key in a prefix cache, which a store keeps from one run to the next.
    pub(super) fn key(&self) -> u128 {
        match self {
            Self::Unsigned(id) => u128::from(*id),
            Self::Negative(id) => i128::from(*id).cast_unsigned(),
            Self::Text(id) => KeyHasher::new(id.as_bytes()).key(None, &[]),
        }
    }
}

/// Well above a SHA-512 digest in hexadecimal.
const LONGEST_ID: usize = 256;

impl Record {
    pub(super) fn parse(object: &str) -> serde_json::Result<Self> {
        serde_json::from_str(object).or_else(|_| serde_json::from_str(&strict(object)))
    }
}

/// Rewrites what JSON forbids but people and Python write: trailing commas, and numbers that are
/// not finite. Every line stays where it was.
fn strict(object: &str) -> String {
    let mut json = String::with_capacity(object.len());
    let (mut rest, mut in_string, mut escaped) = (object, false, false);
    while let Some(next) = rest.chars().next() {
        let mut words = ["NaN", "Infinity", "-Infinity"].into_iter();
        if !in_string && let Some(after) = words.find_map(|word| rest.strip_prefix(word)) {
            json += "null";
            rest = after;
            continue;
        }
        rest = &rest[next.len_utf8()..];
        if in_string || next != ',' || !rest.trim_start().starts_with([']', '}']) {
            json.push(next);
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
    }
    json
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RecordVisitor)
    }
}

struct RecordVisitor;

impl<'de> Visitor<'de> for RecordVisitor {
    type Value = Record;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with `hash_ids`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Record, A::Error> {
        let mut ids = None;
        while let Some(key) = map.next_key::<String>()? {
            let letters = key.chars().filter(|letter| letter.is_alphanumeric());
            if !letters.flat_map(char::to_lowercase).eq("hashids".chars()) {
                map.next_value::<IgnoredAny>()?;
            } else if ids.replace(map.next_value()?).is_some() {
                return Err(de::Error::duplicate_field("hash_ids"));
            }
        }
        ids.map(Record)
            .ok_or_else(|| de::Error::missing_field("hash_ids"))
    }
}

impl<'de> Deserialize<'de> for BlockId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IdVisitor)
    }
}

struct IdVisitor;

impl Visitor<'_> for IdVisitor {
    type Value = BlockId;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a block id: a whole number of up to 64 bits, or a short string")
    }

    fn visit_u64<E: de::Error>(self, id: u64) -> Result<BlockId, E> {
        Ok(BlockId::Unsigned(id))
    }

    fn visit_i64<E: de::Error>(self, id: i64) -> Result<BlockId, E> {
        Ok(u64::try_from(id).map_or(BlockId::Negative(id), BlockId::Unsigned))
    }

    fn visit_f64<E: de::Error>(self, id: f64) -> Result<BlockId, E> {
        // From 2⁵³ on, different ids round to the same number.
        if id.fract() == 0.0 && id.abs() < (1u64 << 53) as f64 {
            self.visit_i64(id as i64)
        } else {
            Err(E::invalid_value(de::Unexpected::Float(id), &self))
        }
    }

    fn visit_str<E: de::Error>(self, id: &str) -> Result<BlockId, E> {
        let id = id.trim();
        if let Ok(number) = id.parse() {
            self.visit_u64(number)
        } else if let Ok(number) = id.parse() {
            self.visit_i64(number)
        } else if (1..=LONGEST_ID).contains(&id.len()) {
            Ok(BlockId::Text(id.into()))
        } else {
            let length = id.len();
            Err(E::custom(format_args!(
                "a block id has {length} bytes, and must have from 1 to {LONGEST_ID}"
            )))
        }
    }
}
