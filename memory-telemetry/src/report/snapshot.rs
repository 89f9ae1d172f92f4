//! The state of an allocator at one moment, and its versioned JSON form.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::timeline::Timeline;

/// Rises only for a change that an older reader would misread. A new field is not one.
const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 30;

/// Who holds what at one moment.
///
/// A tracker gives one, with the reserved figures and the timeline if there is a pool beneath it.
/// For any other allocator, the caller can fill those in.
///
/// ```
/// use memory_telemetry::Snapshot;
///
/// let mut snapshot = Snapshot::default();
/// snapshot.title = "decoder".into();
/// snapshot.reserved_bytes = Some(1 << 30);
///
/// let mut json = Vec::new();
/// snapshot.write_json(&mut json)?;
/// assert_eq!(Snapshot::read_json(&json[..])?, snapshot);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// What was observed, as the page's heading.
    #[serde(default)]
    pub title: String,
    /// All labels together.
    pub usage: Usage,
    /// The most by which any `peak_bytes` here may be off, either way. Zero if they are exact.
    #[serde(default)]
    pub peak_error_bytes: u64,
    /// Bytes that the pool holds from its backend, idle ones included.
    pub reserved_bytes: Option<u64>,
    /// The most that the pool has held.
    pub peak_reserved_bytes: Option<u64>,
    /// The most that the pool may hold.
    pub limit_bytes: Option<u64>,
    /// Usage by label. The empty label stands for requests without one.
    #[serde(default)]
    pub labels: BTreeMap<String, Usage>,
    /// The live blocks, if they were tracked one by one.
    #[serde(default)]
    pub blocks: Vec<LiveBlock>,
    /// Live and reserved bytes over time.
    #[serde(default)]
    pub timeline: Timeline,
}

/// Counts of requested bytes, before any rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Allocated and not yet freed.
    pub live_bytes: u64,
    /// The most that were live at once.
    pub peak_bytes: u64,
    /// Ever allocated.
    pub total_bytes: u64,
    /// Blocks that are allocated and not yet freed.
    pub live_blocks: u64,
    /// Blocks ever allocated.
    pub allocations: u64,
    /// Requests that were refused.
    pub failed_allocations: u64,
}

/// A block that was live when a [`Snapshot`] was taken.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LiveBlock {
    /// Where it begins, in its backend's address space.
    pub address: u64,
    /// Its requested size.
    pub bytes: u64,
    /// Its label, or nothing.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub label: String,
    /// How long it had been live, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub age: Option<Duration>,
    /// The calls that allocated it, if they were captured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backtrace: Option<String>,
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    body: T,
}

impl Snapshot {
    /// Writes JSON with a `version` field. Every later release will read it.
    pub fn write_json(&self, writer: impl Write) -> io::Result<()> {
        let mut writer = BufWriter::new(writer);
        serde_json::to_writer_pretty(
            &mut writer,
            &Versioned {
                version: VERSION,
                body: self,
            },
        )?;
        writer.write_all(b"\n")?;
        writer.flush()
    }

    /// Reads what [`write_json`](Self::write_json) wrote, up to 1 GiB of it.
    ///
    /// # Errors
    ///
    /// [`io::ErrorKind::InvalidData`], with the line where there is one, for any other content
    /// and for a version newer than this library.
    pub fn read_json(mut reader: impl Read) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
        let malformed = |error| invalid(format!("not a memory snapshot: {error}"));

        // A look at the start spares reading a large file of another kind.
        let mut file = Vec::new();
        reader.by_ref().take(4096).read_to_end(&mut file)?;
        if file.starts_with(b"\xef\xbb\xbf") {
            file.drain(..3);
        }
        if !file.trim_ascii_start().starts_with(b"{") {
            return Err(invalid(
                "not a memory snapshot: expected a JSON object in UTF-8 at line 1".into(),
            ));
        }
        reader.take(MAX_FILE_BYTES).read_to_end(&mut file)?;
        if file.len() as u64 > MAX_FILE_BYTES {
            return Err(invalid(format!(
                "the snapshot is above the limit of {} GiB",
                MAX_FILE_BYTES >> 30
            )));
        }
        match serde_json::from_slice::<Header>(&file)
            .map_err(malformed)?
            .version
        {
            VERSION => serde_json::from_slice(&file).map_err(malformed),
            other => Err(invalid(format!(
                "the snapshot has version {other}, and this release reads version {VERSION}"
            ))),
        }
    }
}
