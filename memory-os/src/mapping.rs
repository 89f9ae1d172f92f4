//! Anonymous mappings.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use memory_core_handles::{Error, PageType, Request, Result};

use crate::capacity::MAPPED_BYTES;
use crate::pages::{check_supported, page_size, page_size_of};
use crate::{Extent, NodeTable, NumaCalls, Policy, headroom, mlockall};
use memory_core_handles::internal::ForkStamp;

/// How a new mapping counts against the kernel's commit limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommitAccounting {
    /// It is counted, so the kernel refuses an impossible size.
    Counted,
    /// It is usable but not counted, unless the machine forbids overcommit.
    Uncounted,
    /// It is addresses only, until [`Extent::make_usable`].
    AddressesOnly,
}

/// Private, zeroed pages that are unmapped on drop.
///
/// Reserved huge pages raise `SIGBUS` when touched unless [`Extent::populate`] has succeeded. A
/// forked child does not inherit them, since copying one on write could raise it in the parent.
#[derive(Debug)]
pub struct Mapping {
    extent: Extent,
    fork_stamp: ForkStamp,
    escaped_mlockall: bool,
}

impl Mapping {
    /// Maps `len` bytes, rounded up to whole pages of `page_type`, and touches none.
    pub fn new(len: usize, align: usize, page_type: PageType) -> Result<Self> {
        Self::with_accounting(len, align, page_type, CommitAccounting::Counted)
    }

    /// Maps `len` bytes, prefers `node` for them, and faults them in with several threads.
    ///
    /// The size is rounded up to a small page only, and whole transparent huge pages are used
    /// within it. [`is_on_node`](Self::is_on_node) says whether the preference was met.
    pub fn populated_near(len: usize, align: usize, node: Option<u16>) -> Result<Self> {
        Request::new(len).with_align(align).check()?;
        let huge = page_size_of(PageType::TransparentHuge);
        let align = if len >= huge { align.max(huge) } else { align };
        let mapping = Self::new(len, align, PageType::Default)?;
        // Only a hint: the memory is as good without it.
        let _ = mapping.extent.advise(libc::MADV_HUGEPAGE);
        if let Some(node) = node
            && let Err(error) =
                NumaCalls::DIRECT.set_policy(mapping.extent.range(), Policy::Prefer(node))
        {
            tracing::warn!(node, %error, "cannot prefer a NUMA node; the pages may be on any");
        }
        mapping.extent.populate()?;
        Ok(mapping)
    }

    pub(crate) fn with_accounting(
        len: usize,
        align: usize,
        page_type: PageType,
        accounting: CommitAccounting,
    ) -> Result<Self> {
        Request::new(len).with_align(align).check()?;
        check_supported(page_type)?;
        let page = page_size_of(page_type);
        let rounded = len.max(1).next_multiple_of(page);
        Self::map(rounded, align.max(page), page_type, accounting).map_err(|cause| {
            let error = Error::from_io("map", "mmap", &cause).with_requested(len);
            headroom::explain_mmap_error(error, rounded)
        })
    }

    fn map(
        len: usize,
        align: usize,
        page_type: PageType,
        accounting: CommitAccounting,
    ) -> io::Result<Self> {
        let mut flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        if let Some(size) = page_type.huge_size() {
            // The kernel's reservations ignore nodes and cgroups, so only populating shows a shortage.
            flags |= libc::MAP_HUGETLB | libc::MAP_NORESERVE;
            flags |= (size.ilog2() << libc::MAP_HUGE_SHIFT) as c_int;
        }
        if accounting != CommitAccounting::Counted {
            flags |= libc::MAP_NORESERVE;
        }
        // The slack for alignment starts out inaccessible, so that it is never counted.
        let slack = align - page_type.huge_size().unwrap_or_else(page_size);
        let usable = accounting != CommitAccounting::AddressesOnly;
        // So does a reservation after `mlockall`, which faults in whatever is accessible.
        let escaped_mlockall =
            accounting != CommitAccounting::Counted && mlockall::future_lock_mode().is_some();
        let starts_usable = usable && slack == 0 && !escaped_mlockall;
        let protection = match starts_usable {
            true => libc::PROT_READ | libc::PROT_WRITE,
            false => libc::PROT_NONE,
        };
        // The kernel never marks reserved huge pages as locked.
        let base = if escaped_mlockall && page_type.huge_size().is_none() {
            mlockall::map_unlocked(len + slack, flags)?
        } else {
            // SAFETY: the kernel chooses the address, so no existing memory is affected.
            unsafe { libc::mmap(ptr::null_mut(), len + slack, protection, flags, -1, 0) }
        };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let base = base.expose_provenance();
        let addr = base.next_multiple_of(align);
        // SAFETY: both ends are parts of the new mapping that nothing refers to.
        unsafe {
            unmap(base, addr - base);
            unmap(addr + len, base + slack - addr);
        }

        let extent = Extent::new(addr, len, page_type);
        MAPPED_BYTES.fetch_add(len, Relaxed);
        let mapping = Self {
            extent,
            fork_stamp: ForkStamp::now(),
            escaped_mlockall,
        };
        if usable && !starts_usable {
            extent.make_usable()?;
        }
        match page_type {
            PageType::Default => {}
            // This fails only on a kernel without transparent huge pages, where it is not needed.
            PageType::Small => drop(extent.advise(libc::MADV_NOHUGEPAGE)),
            PageType::TransparentHuge => extent.advise(libc::MADV_HUGEPAGE)?,
            _ => extent.exclude_from_fork()?,
        }
        Ok(mapping)
    }

    /// Changes the size to `len` bytes, rounded up to whole pages, and returns whether it could.
    /// To grow, the kernel may move the pages to any address, and gives the new ones their policy.
    ///
    /// # Safety
    ///
    /// Nothing uses the mapping, and its old address is not used again after a success.
    pub(crate) unsafe fn resize(&mut self, len: usize) -> bool {
        let (page_type, old_len) = (self.extent.page_type(), self.extent.size());
        let len = len.next_multiple_of(page_size_of(page_type));
        if len == old_len {
            return true;
        } else if self.extent.is_reserved_huge() {
            return false;
        }
        let old = self.extent.as_ptr().cast();
        // SAFETY: the range is this mapping, which the caller lets move. A failure changes nothing.
        let new = unsafe { libc::mremap(old, old_len, len, libc::MREMAP_MAYMOVE) };
        if new == libc::MAP_FAILED {
            return false;
        }
        MAPPED_BYTES.fetch_add(len, Relaxed);
        MAPPED_BYTES.fetch_sub(old_len, Relaxed);
        self.extent = Extent::new(new.expose_provenance(), len, page_type);
        true
    }

    /// The pages.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Whether it is a reservation that `mlockall` would have locked.
    pub(crate) fn escaped_mlockall(&self) -> bool {
        self.escaped_mlockall
    }

    /// The first byte. Its provenance is exposed.
    pub fn as_ptr(&self) -> NonNull<u8> {
        NonNull::new(self.extent.as_ptr().cast()).unwrap_or(NonNull::dangling())
    }

    /// The size in bytes: at least one page.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.extent.size()
    }

    /// Whether every page is known to be on `node`.
    pub fn is_on_node(&self, node: u16) -> bool {
        if let [only] = NodeTable::read(Path::new("/")).online() {
            return *only == node;
        }
        self.extent.page_batches().all(|pages| {
            let found = NumaCalls::DIRECT.locate(&pages);
            found.is_ok_and(|nodes| nodes.iter().all(|&found| found == Some(node)))
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPED_BYTES.fetch_sub(self.extent.size(), Relaxed);
        // In a forked child the addresses of huge pages are free, and may have been reused.
        if !(self.extent.is_reserved_huge() && self.fork_stamp.is_inherited()) {
            // SAFETY: this value owns the range, and whoever took its address keeps it alive.
            unsafe { unmap(self.extent.addr(), self.extent.size()) }
        }
    }
}

/// # Safety
///
/// The caller owns the range, and nothing uses it.
unsafe fn unmap(addr: usize, len: usize) {
    let start = ptr::with_exposed_provenance_mut(addr);
    // SAFETY: the caller gives the range up.
    unsafe {
        // At `vm.max_map_count` the kernel cannot cut a hole; the pages can still go back.
        if len > 0 && libc::munmap(start, len) != 0 {
            libc::madvise(start, len, libc::MADV_DONTNEED);
        }
    }
}
