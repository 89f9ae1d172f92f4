//! The tensors of a safetensors file, each as a region.
#![allow(unsafe_code)]

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ::safetensors::tensor::Metadata;
use memory_core_handles::{
    Error, ErrorKind, MemoryDescriptor, Part, Region, RegionExt, Result, Span,
};

use crate::file::NAME;
use crate::{DiskOptions, DiskStorage, IoMode};

/// The file begins with the header's length, in this many bytes.
const PREFIX: usize = size_of::<u64>();
/// The format's own limit, which keeps a damaged length from taking all memory.
const LARGEST_HEADER: u64 = 100_000_000;

/// A safetensors file, open for reading. Opening reads and checks only the header.
///
/// ```no_run
/// use memory_disk::SafetensorsFile;
/// use memory_disk::prelude::*;
///
/// for tensor in SafetensorsFile::open("model.safetensors")?.tensors() {
///     let mut bytes = vec![0u8; tensor.size()];
///     copy(tensor, &mut bytes)?;
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct SafetensorsFile {
    storage: Arc<DiskStorage>,
    tensors: Vec<StoredTensor>,
}

/// One tensor of a [`SafetensorsFile`], as the source of a copy. It keeps the file open.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    bytes: Part<Arc<DiskStorage>>,
}

impl SafetensorsFile {
    /// Opens the file at `path`, and never changes it. Fails with [`ErrorKind::Corrupt`] if the
    /// header is not valid, or if the file is not exactly as long as the header says.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, DiskOptions::new())
    }

    /// [`open`](Self::open), with options.
    pub fn open_with(path: impl AsRef<Path>, options: DiskOptions) -> Result<Self> {
        let storage = Arc::new(DiskStorage::open_read_only(path.as_ref(), options)?);
        let (header, data_start) = read_header(&storage)?;
        let mut listed: Vec<_> = header.tensors().into_iter().collect();
        // Empty tensors share an offset, so the name settles their order.
        listed.sort_by(|(a, of_a), (b, of_b)| (of_a.data_offsets, a).cmp(&(of_b.data_offsets, b)));
        let mut tensors = Vec::with_capacity(listed.len());
        for (name, info) in listed {
            let (start, end) = info.data_offsets;
            tensors.push(StoredTensor {
                name,
                dtype: info.dtype.to_string(),
                shape: info.shape.clone(),
                bytes: Part::new(storage.clone(), data_start + start, end - start)?,
            });
        }
        Ok(Self { storage, tensors })
    }

    /// The tensors, in the order in which they lie in the file.
    pub fn tensors(&self) -> &[StoredTensor] {
        &self.tensors
    }

    /// How the file is being read.
    pub fn io_mode(&self) -> IoMode {
        self.storage.io_mode()
    }
}

/// The header, whose tensors fill the rest of the file, and the offset at which they begin.
fn read_header(storage: &DiskStorage) -> Result<(Metadata, usize)> {
    let corrupt = |fault: &dyn fmt::Display| {
        let path = storage.file().path().display();
        let detail = format!("{path} is not a whole safetensors file: {fault}");
        Error::new(ErrorKind::Corrupt, "open", detail).with_backend(NAME)
    };
    let Some(rest) = storage.size().checked_sub(PREFIX) else {
        return Err(corrupt(&"it is too short to have a header"));
    };
    let mut prefix = [0u8; PREFIX];
    storage.read_at(0, &mut prefix)?;
    let length = u64::from_le_bytes(prefix);
    let most = LARGEST_HEADER.min(rest as u64);
    if length > most {
        let fault = format!("its header claims {length} bytes, and can have at most {most}");
        return Err(corrupt(&fault));
    }
    let mut json = vec![0u8; length as usize];
    storage.read_at(PREFIX, &mut json)?;
    // The crate's `read_metadata` wants the whole file in memory. This makes the same checks of
    // offsets, types and shapes, and leaves only that of the file's length.
    let header: Metadata = serde_json::from_slice(&json).map_err(|cause| corrupt(&cause))?;
    let (listed, present) = (header.data_len(), rest - json.len());
    if listed != present {
        let fault = format!("its header lists {listed} bytes of tensors, and {present} follow");
        return Err(corrupt(&fault));
    }
    Ok((header, PREFIX + json.len()))
}

impl StoredTensor {
    /// Its name, such as `model.norm.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements, as the file spells it, such as `BF16` or `F8_E4M3`.
    pub fn dtype(&self) -> &str {
        &self.dtype
    }

    /// Its dimensions. The bytes are in row-major order, and little-endian.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

// SAFETY: the span is that of the part, which this value owns.
unsafe impl Region for StoredTensor {
    fn span(&self) -> Span<'_> {
        self.bytes.span()
    }
}

memory_core_handles::describe_by_span!([] StoredTensor);
