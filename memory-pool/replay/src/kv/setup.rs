//! From the command line's tiers to running ones.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use memory_core_handles::internal::ByteSize;
use memory_core_handles::{Backend, Need, PageType};
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool_stack::BackendName;
use memory_pool_tiers::Tiers;
use memory_telemetry::MemoryBudget;

use crate::backends;
use crate::failure::Failure;

/// `NAME=SIZE`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TierArg {
    name: BackendName,
    size: MemoryBudget,
}

impl FromStr for TierArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected NAME=SIZE, as in host=256MiB or disk=10%";
        let (name, size) = text.split_once('=').ok_or(expected)?;
        Ok(Self {
            name: name.parse().map_err(|error| format!("{error}"))?,
            size: size.parse().map_err(|error| format!("{error}"))?,
        })
    }
}

pub(super) struct TierSetup {
    pub(super) tiers: Tiers,
    /// The first disk, to ask how it does its I/O.
    pub(super) disk: Option<Arc<DiskBackend>>,
}

/// The backends of the tiers, fastest first, each with its name and capacity.
pub(crate) struct OpenedTiers {
    pub(crate) tiers: Vec<(BackendName, Arc<dyn Backend>, usize)>,
    disk: Option<Arc<DiskBackend>>,
}

pub(super) fn build(
    given: &[TierArg],
    dir: Option<&Path>,
    block_size: usize,
    blocks: usize,
) -> Result<TierSetup, Failure> {
    let OpenedTiers { tiers, disk } = open(given, dir, block_size, blocks)?;
    // Blocks never change, so writing one twice would spend the disk's time for very few hits.
    let mut builder = Tiers::builder().keep_clean_copies();
    for (_, backend, capacity) in tiers {
        builder = builder.tier(backend, capacity);
    }
    let tiers = builder.build().map_err(Failure::input)?;
    Ok(TierSetup { tiers, disk })
}

/// `blocks` of `block_size` bytes are all that the run could ever store.
pub(crate) fn open(
    given: &[TierArg],
    dir: Option<&Path>,
    block_size: usize,
    blocks: usize,
) -> Result<OpenedTiers, Failure> {
    let (mut tiers, mut disk) = (Vec::new(), None);
    // What the tiers in host memory will touch. The kernel would grant more, and then kill.
    let mut resident: usize = 0;
    for (name, capacity) in sized(given, dir, block_size)? {
        let backend: Arc<dyn Backend> = match name {
            // Direct I/O pins each page of a block, which huge pages make much cheaper.
            BackendName::Host => Arc::new(
                HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred),
            ),
            BackendName::Disk => {
                let opened = DiskBackend::new(dir.map_or_else(std::env::temp_dir, Path::to_owned))
                    .map(Arc::new);
                let opened =
                    opened.map_err(|it| Failure::input(format!("cannot use disk: {it}")))?;
                disk.get_or_insert_with(|| Arc::clone(&opened));
                opened
            }
            _ => backends::open(name, dir)?,
        };
        let needed = block_size.next_multiple_of(backend.info().alignment());
        if capacity < needed {
            return Err(Failure::input(format!(
                "the tier {name} has {}, which is less than one block of {}",
                ByteSize(capacity),
                ByteSize(needed)
            )));
        }
        if backend.info().access().is_addressable() {
            resident = resident.saturating_add(capacity.min(needed.saturating_mul(blocks)));
        }
        tiers.push((name, backend, capacity));
    }
    if let Some(available) = backends::available(BackendName::Host, dir)
        && resident as u64 > available
    {
        return Err(Failure::input(format!(
            "the tiers would fill {} of host memory, and {} is available",
            ByteSize(resident),
            ByteSize(available as usize)
        )));
    }
    Ok(OpenedTiers { tiers, disk })
}

fn sized(
    given: &[TierArg],
    dir: Option<&Path>,
    block_size: usize,
) -> Result<Vec<(BackendName, usize)>, Failure> {
    let to_usize = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    if given.is_empty() {
        let small = |(name, usual): (BackendName, usize)| {
            let spare = backends::available(name, dir).map_or(usize::MAX, to_usize) / 4;
            (name, usual.max(block_size * 4).min(spare))
        };
        let usual = [
            (BackendName::Host, 64 << 20),
            (BackendName::Disk, 512 << 20),
        ];
        return Ok(usual.map(small).to_vec());
    }
    let mut names: Vec<_> = given.iter().map(|tier| tier.name).collect();
    BackendName::resolve_pinned(&mut names);
    let tiers = names.into_iter().zip(given);
    tiers
        .map(|(name, tier)| {
            Ok((
                name,
                to_usize(name.resolve(tier.size, dir).map_err(Failure::input)?),
            ))
        })
        .collect()
}
