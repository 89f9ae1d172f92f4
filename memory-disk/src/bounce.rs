//! Aligned working space for direct I/O.
#![allow(unsafe_code)]

use std::{io, ptr, slice};

use memory_core_handles::PageType;
use memory_os::{Mapping, page_size_of};

/// Space that a thread keeps from one operation to the next.
#[derive(Default)]
pub(crate) struct BounceBuffer {
    on_heap: Vec<u8>,
    huge_page: Option<Mapping>,
}

impl BounceBuffer {
    /// `len` bytes at a multiple of `align`, with whatever they last held.
    pub(crate) fn get(&mut self, len: usize, align: usize) -> io::Result<&mut [u8]> {
        // Scattered small pages are a segment each for the device, which can cost a third of its
        // speed. A huge page is one, and is taken where it is not much larger than the need.
        let huge = page_size_of(PageType::TransparentHuge);
        let suits = (huge / 4..=huge).contains(&len) && align <= huge;
        if suits && self.huge_page.is_none() {
            self.huge_page = Mapping::new(huge, huge, PageType::TransparentHuge).ok();
        }
        let Some(page) = self.huge_page.as_ref().filter(|_| suits) else {
            return aligned(&mut self.on_heap, len, align);
        };
        let start = ptr::with_exposed_provenance_mut(page.extent().addr());
        // SAFETY: the mapping has at least `len` initialised bytes, and is borrowed uniquely.
        Ok(unsafe { slice::from_raw_parts_mut(start, len) })
    }
}

/// `len` bytes of `buffer` at a multiple of `align`. Bytes that it has to add are zero.
pub(crate) fn aligned(buffer: &mut Vec<u8>, len: usize, align: usize) -> io::Result<&mut [u8]> {
    if let Some(more) = (len + align).checked_sub(buffer.len()) {
        buffer.try_reserve_exact(more)?;
        buffer.resize(len + align, 0);
    }
    let skip = buffer.as_ptr().addr().wrapping_neg() % align;
    Ok(&mut buffer[skip..][..len])
}
