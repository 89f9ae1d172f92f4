//! Telling the kernel where pages should be, and asking it where they are.
//!
//! None of these calls changes a byte of memory, so they take plain addresses and are safe.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_ulong, c_void};
use std::ops::Range;
use std::{io, ptr};

use crate::extent::checked;

/// `MPOL_F_NODE | MPOL_F_ADDR`.
const MPOL_F_NODE_OF_ADDRESS: c_ulong = 0b11;
const MPOL_MF_MOVE: c_int = 1 << 1;
const WORD_BITS: usize = c_ulong::BITS as usize;

/// Where the pages of a range go when they are first touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy<'a> {
    /// On this node while it has room, and elsewhere after that.
    Prefer(u16),
    /// On this node only. A touch that the node cannot serve kills a process.
    Bind(u16),
    /// On these nodes in turn, and elsewhere when one is full.
    Interleave(&'a [u16]),
}

/// `mbind(start, len, mode, mask, mask_bits)` with no flags; -1 and `errno` on failure.
pub type Mbind = unsafe fn(*mut c_void, c_ulong, c_int, *const c_ulong, c_ulong) -> c_long;
/// `move_pages(count, pages, nodes, status, flags)` on this process; -1 and `errno` on failure.
pub type MovePages =
    unsafe fn(c_ulong, *mut *mut c_void, *const c_int, *mut c_int, c_int) -> c_long;

/// The route by which the NUMA system calls reach the kernel.
#[derive(Clone, Copy, Debug)]
pub struct NumaCalls {
    mbind: Mbind,
    move_pages: MovePages,
}

impl NumaCalls {
    /// Straight to the kernel.
    pub const DIRECT: Self = Self {
        mbind: |start, len, mode, mask, bits| {
            // SAFETY: callers pass a mask of `bits` bits, the only memory that the kernel reads.
            unsafe {
                libc::syscall(
                    libc::SYS_mbind,
                    start,
                    len,
                    c_long::from(mode),
                    mask,
                    bits,
                    0_usize,
                )
            }
        },
        move_pages: |count, pages, nodes, status, flags| {
            // SAFETY: callers pass arrays of `count` entries, or null for `nodes`.
            unsafe { libc::syscall(libc::SYS_move_pages, 0, count, pages, nodes, status, flags) }
        },
    };

    /// Another route to the same calls.
    ///
    /// # Safety
    ///
    /// Each function must touch no more memory than the system call of its name.
    pub const unsafe fn new(mbind: Mbind, move_pages: MovePages) -> Self {
        Self { mbind, move_pages }
    }

    /// Sets the policy of a page-aligned range of addresses. Pages that exist stay where they are.
    pub fn set_policy(&self, range: Range<usize>, policy: Policy<'_>) -> io::Result<()> {
        let (mode, nodes) = match &policy {
            Policy::Prefer(node) => (libc::MPOL_PREFERRED, std::slice::from_ref(node)),
            Policy::Bind(node) => (libc::MPOL_BIND, std::slice::from_ref(node)),
            Policy::Interleave(nodes) => (libc::MPOL_INTERLEAVE, *nodes),
        };
        let highest = nodes.iter().copied().max().map_or(0, usize::from);
        let mut mask: Vec<c_ulong> = vec![0; highest / WORD_BITS + 1];
        for node in nodes.iter().copied().map(usize::from) {
            mask[node / WORD_BITS] |= 1 << (node % WORD_BITS);
        }
        // The kernel reads one bit fewer than it is told.
        let bits = (mask.len() * WORD_BITS + 1) as c_ulong;
        let start = ptr::without_provenance_mut(range.start);
        // SAFETY: `mask` holds the `bits - 1` bits that the kernel reads.
        checked(unsafe { (self.mbind)(start, range.len() as c_ulong, mode, mask.as_ptr(), bits) })
    }

    /// The node of the page at each address, or `None` for a page that is not resident.
    pub fn locate(&self, addresses: &[usize]) -> io::Result<Vec<Option<u16>>> {
        let status = match self.call_move_pages(addresses, None) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return locate_without_move_pages(addresses);
            }
            status => status?,
        };
        Ok(status
            .into_iter()
            .map(|node| node.try_into().ok())
            .collect())
    }

    /// Asks the kernel to move the pages at these addresses to `node`. It may leave some behind
    /// and still succeed, so [`locate`](Self::locate) them afterwards.
    pub fn relocate(&self, addresses: &[usize], node: u16) -> io::Result<()> {
        self.call_move_pages(addresses, Some(node)).map(drop)
    }

    fn call_move_pages(&self, addresses: &[usize], to: Option<u16>) -> io::Result<Vec<c_int>> {
        let count = addresses.len();
        let mut pages: Vec<*mut c_void> = addresses
            .iter()
            .copied()
            .map(ptr::without_provenance_mut)
            .collect();
        let targets = to.map(|node| vec![c_int::from(node); count]);
        let (nodes, flags) = match &targets {
            Some(targets) => (targets.as_ptr(), MPOL_MF_MOVE),
            None => (ptr::null(), 0),
        };
        let mut status = vec![-1; count];
        // SAFETY: `pages`, `status` and, unless it is null, `nodes` have `count` entries each.
        checked(unsafe {
            (self.move_pages)(
                count as c_ulong,
                pages.as_mut_ptr(),
                nodes,
                status.as_mut_ptr(),
                flags,
            )
        })?;
        Ok(status)
    }
}

/// Docker's filter refuses `move_pages` even to a container that may call `mbind`.
fn locate_without_move_pages(addresses: &[usize]) -> io::Result<Vec<Option<u16>>> {
    let locate = |&page: &usize| {
        let (mut resident, mut node) = (0_u8, -1 as c_int);
        // SAFETY: for one page the first call writes one byte, and the second one integer.
        unsafe {
            checked(libc::syscall(
                libc::SYS_mincore,
                page,
                1_usize,
                &raw mut resident,
            ))?;
            // Asking about a page that is not resident would fault it in.
            if resident & 1 == 1 {
                let (node, flags) = (&raw mut node, MPOL_F_NODE_OF_ADDRESS);
                checked(libc::syscall(
                    libc::SYS_get_mempolicy,
                    node,
                    0_usize,
                    0_usize,
                    page,
                    flags,
                ))?;
            }
        }
        Ok(node.try_into().ok())
    };
    addresses.iter().map(locate).collect()
}
