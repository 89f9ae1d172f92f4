//! The description of a stack, as serde reads and writes it.

use std::fmt;
use std::path::PathBuf;

use memory_pool_alloc::Growth;
use memory_telemetry::{MemoryBudget, parse_size};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::BackendName;

/// A backend with a budget, a pool, a tracker and tiers. [`build`](Self::build) makes them.
///
/// Only `backend` must be given. An unknown field is refused, and in any format an error starts
/// with the path of its field, such as `tiers[1].capacity`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StackConfig {
    /// The memory beneath the pool.
    pub backend: BackendName,
    /// What errors and metrics call the budget and its holders. By default the backend's name.
    pub name: Option<String>,
    /// The folder of `disk`, here and in the tiers. By default the temporary one.
    pub dir: Option<PathBuf>,
    /// One limit for the pool and for the tiers on the same backend.
    pub budget: Option<MemoryBudget>,
    /// The pool's settings.
    pub pool: PoolConfig,
    /// A tracker above the pool.
    pub tracker: Option<TrackerConfig>,
    /// Tiers beside the pool, the fastest first.
    pub tiers: Vec<TierConfig>,
    /// The tiers' low and high watermarks.
    pub watermarks: Option<(f64, f64)>,
}

/// The settings of `PoolBuilder`, under the same names. A size is a number of bytes, or text such
/// as `"4GiB"`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PoolConfig {
    /// The most to hold, as a size or as a share of the backend's resource.
    pub limit: Option<MemoryBudget>,
    /// Bytes to take at once.
    #[serde(deserialize_with = "size")]
    pub initial: Option<usize>,
    /// `"pages"` or `"chunks"`.
    pub growth: Option<Growth>,
    /// The size of a page or of a chunk.
    #[serde(deserialize_with = "size")]
    pub step: Option<usize>,
    /// The bound on waste, as a share.
    pub max_waste: Option<f64>,
    /// The idle bytes above which memory goes back.
    #[serde(deserialize_with = "size")]
    pub idle_threshold: Option<usize>,
    /// The most bytes of small blocks that one thread keeps.
    #[serde(deserialize_with = "size")]
    pub thread_cache: Option<usize>,
}

/// The settings of a `Tracker`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrackerConfig {
    /// How much it keeps.
    pub detail: TrackerDetail,
    /// A file for a trace of every allocation and free.
    pub record_to: Option<PathBuf>,
}

/// How much a tracker keeps, in rising order of cost. The last three are options of
/// `TrackerBuilder`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TrackerDetail {
    /// Counts for each label.
    #[default]
    Counts,
    /// Peaks that are exact with any number of threads.
    ExactPeaks,
    /// Every live block.
    Blocks,
    /// The calls that made each block.
    Backtraces,
}

/// One tier.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TierConfig {
    /// Its memory.
    pub backend: BackendName,
    /// A size, or a share of the backend's resource. It can be left out where the stack's budget
    /// limits the tier.
    pub capacity: Option<MemoryBudget>,
}

/// The derived code for [`StackConfig`], whose own implementation adds the path to an error.
#[derive(Deserialize)]
#[serde(remote = "StackConfig", rename = "StackConfig", deny_unknown_fields)]
struct Fields {
    backend: BackendName,
    name: Option<String>,
    dir: Option<PathBuf>,
    budget: Option<MemoryBudget>,
    #[serde(default)]
    pool: PoolConfig,
    tracker: Option<TrackerConfig>,
    #[serde(default)]
    tiers: Vec<TierConfig>,
    watermarks: Option<(f64, f64)>,
}

impl<'de> Deserialize<'de> for StackConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut track = serde_path_to_error::Track::new();
        let tracked = serde_path_to_error::Deserializer::new(deserializer, &mut track);
        Fields::deserialize(tracked).map_err(|error| match track.path() {
            path if path.iter().next().is_none() => error,
            path => de::Error::custom(format_args!("`{path}`: {error}")),
        })
    }
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    Ok(Option::<Size>::deserialize(deserializer)?.map(|size| size.0))
}

struct Size(usize);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Only self-describing formats can offer a choice between text and a number.
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(TextOrBytes)
        } else {
            deserializer.deserialize_u64(TextOrBytes)
        }
    }
}

struct TextOrBytes;

impl de::Visitor<'_> for TextOrBytes {
    type Value = Size;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number of bytes, or text such as \"4GiB\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
        self.visit_u64(parse_size(text).map_err(E::custom)?)
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<Size, E> {
        bytes.try_into().map(Size).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
        self.visit_str(&bytes.to_string())
    }
}
