//! Turns a batch of moves into kernel operations, merging those that are adjacent in the file.

use std::ops::Range;

use crate::sys::Alignment;

/// Larger operations are no faster, and leave a single big copy with too few in flight.
pub(crate) const MAX_OPERATION_BYTES: usize = 1 << 20;
/// Below this, copying through a bounce buffer costs less than a further operation.
const LEAST_TO_SPLIT: usize = 128 << 10;
/// A quarter of `IOV_MAX`, and enough to fill an operation with 4 KiB blocks.
const MAX_SEGMENTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

/// Bytes to move between an address and a file offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) memory: usize,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// How a file may be addressed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) alignment: Alignment,
    /// From here on, bytes go through the page cache: a direct write of the last sector would
    /// lengthen a file that ends inside it.
    pub(crate) tail: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// Straight between the caller's memory and the file.
    Aligned,
    /// Through an aligned buffer, in whole sectors.
    Bounced,
    /// Through the page cache.
    Tail,
}

/// One run of the file, and the pieces of memory that it maps to, in order.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub(crate) route: Route,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) segments: Vec<Range<usize>>,
}

impl Operation {
    /// Drops the first `done` bytes, after a short read or write.
    pub(crate) fn advance(&mut self, mut done: usize) {
        self.offset += done;
        self.len -= done;
        self.segments.retain_mut(|segment| {
            let step = done.min(segment.len());
            segment.start += step;
            done -= step;
            segment.start < segment.end
        });
    }

    pub(crate) fn io_vectors(&self) -> impl Iterator<Item = libc::iovec> {
        self.segments.iter().map(|segment| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(segment.start),
            iov_len: segment.len(),
        })
    }

    fn try_merge(&mut self, route: Route, next: Extent) -> bool {
        let fits = self.route == route
            && self.offset + self.len == next.offset
            && self.len + next.len <= MAX_OPERATION_BYTES
            && self.segments.len() < MAX_SEGMENTS;
        if fits {
            self.len += next.len;
            self.segments.push(next.memory..next.memory + next.len);
        }
        fits
    }
}

impl Geometry {
    pub(crate) fn plan(&self, mut extents: Vec<Extent>) -> Vec<Operation> {
        extents.sort_unstable_by_key(|extent| extent.offset);
        let mut operations: Vec<Operation> = Vec::with_capacity(extents.len());
        for mut rest in extents {
            while rest.len > 0 {
                let piece = self.first_piece(rest);
                let route = self.route(piece);
                let last = operations.last_mut();
                if !last.is_some_and(|last| last.try_merge(route, piece)) {
                    let segment = piece.memory..piece.memory + piece.len;
                    operations.push(Operation {
                        route,
                        offset: piece.offset,
                        len: piece.len,
                        segments: vec![segment],
                    });
                }
                rest.memory += piece.len;
                rest.offset += piece.len;
                rest.len -= piece.len;
            }
        }
        operations
    }

    fn first_piece(&self, extent: Extent) -> Extent {
        let Alignment { memory, sector } = self.alignment;
        let mut len = extent.len;
        if len > MAX_OPERATION_BYTES {
            // Cut at a sector, so that only the two ends of a long move can be partial.
            len = MAX_OPERATION_BYTES - extent.offset % sector;
        }
        if extent.offset < self.tail {
            len = len.min(self.tail - extent.offset);
        }
        // If the whole sectors can move in place, the partial ones at the ends go by themselves.
        let head = extent.offset.wrapping_neg() % sector;
        if len >= LEAST_TO_SPLIT.max(sector) && (extent.memory + head).is_multiple_of(memory) {
            len = if head > 0 { head } else { len - len % sector };
        }
        Extent { len, ..extent }
    }

    fn route(&self, piece: Extent) -> Route {
        let Alignment { memory, sector } = self.alignment;
        if piece.offset >= self.tail {
            Route::Tail
        } else if piece.memory.is_multiple_of(memory)
            && (piece.offset | piece.len).is_multiple_of(sector)
        {
            Route::Aligned
        } else {
            Route::Bounced
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn plan(tail: usize, extents: &[(usize, usize, usize)]) -> Vec<(Route, usize, usize)> {
        let alignment = Alignment {
            memory: 512,
            sector: 4096,
        };
        let extents = extents.iter().map(|&(memory, offset, len)| Extent {
            memory,
            offset,
            len,
        });
        let operations = Geometry { alignment, tail }.plan(extents.collect());
        let shapes = operations.iter();
        shapes.map(|op| (op.route, op.offset, op.len)).collect()
    }

    #[test]
    fn neighbours_in_the_file_merge_in_any_order() {
        let extents = [(0, 8192, 4096), (MIB, 4096, 4096), (512, 16384, 4096)];
        let expected = [(Route::Aligned, 4096, 8192), (Route::Aligned, 16384, 4096)];
        assert_eq!(plan(usize::MAX, &extents), expected);
    }

    #[test]
    fn only_the_ends_of_a_long_unaligned_move_are_bounced() {
        let expected = [
            (Route::Bounced, 100, 4096 - 100),
            (Route::Aligned, 4096, MIB),
            (Route::Aligned, MIB + 4096, MIB - 4096),
            (Route::Bounced, 2 * MIB, 100),
        ];
        assert_eq!(plan(usize::MAX, &[(100, 100, 2 * MIB)]), expected);
    }

    #[test]
    fn a_short_move_and_one_out_of_step_with_its_memory_are_bounced_whole() {
        for (memory, len) in [(100, 20_000), (101, MIB / 2)] {
            let expected = [(Route::Bounced, 100, len)];
            assert_eq!(plan(usize::MAX, &[(memory, 100, len)]), expected);
        }
    }

    #[test]
    fn the_partial_last_page_of_a_file_is_not_written_directly() {
        let expected = [(Route::Aligned, 0, 8192), (Route::Tail, 8192, 5)];
        assert_eq!(plan(8192, &[(0, 0, 8197)]), expected);
    }
}
