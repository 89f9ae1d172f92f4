//! Copies and fills, and when the call that starts one returns.

use super::{Driver, Handle, Kind, Ordinal, Work};
use crate::call::Call;
use crate::cards::Vendor;
use crate::error::{Error, Result, require};
use crate::pointer::In;
use crate::pose::POSE;
use crate::report::{refuse, violation};

/// Where the caller says that one end of a copy is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Host,
    Device,
    On(Ordinal),
    Any,
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) to: usize,
    pub(crate) from: usize,
    pub(crate) len: usize,
}

impl Transfer {
    /// From a batch's arrays of destinations, sources and lengths.
    pub(crate) fn list([to, from, lens]: [In<usize>; 3], count: usize) -> Result<Vec<Self>> {
        let (to, from, lens) = (to.array(count)?, from.array(count)?, lens.array(count)?);
        Ok((0..count)
            .map(|at| Self {
                to: to[at],
                from: from[at],
                len: lens[at],
            })
            .collect())
    }
}

impl Driver {
    fn kind_at(&self, address: usize) -> Option<Kind> {
        self.find(address).map(|found| found.kind)
    }

    fn is_on_host(&self, address: usize) -> bool {
        self.kind_at(address).is_none_or(Kind::is_host)
    }

    fn check_side(&self, address: usize, side: Side) -> Result {
        let fits = match (side, self.kind_at(address)) {
            (Side::Host, Some(kind)) => kind.cpu_may_touch(),
            // A freed address gets its own, better, complaint later.
            (Side::Device, None) => self.was_freed(address),
            (Side::On(device), _) => self
                .locate(address)
                .is_none_or(|(found, owner)| owner == device || found.kind.cpu_may_touch()),
            _ => true,
        };
        if fits {
            Ok(())
        } else {
            Err(refuse(
                Error::InvalidValue,
                format!("{address:#x} is on the wrong side of the copy"),
            ))
        }
    }

    /// The copies of a batch run in no promised order, so here the last goes first.
    pub(crate) fn copy_batch(&mut self, copies: &[Transfer], stream: Handle) -> Result {
        require(!copies.is_empty())?;
        // The size that is known to have crashed it: github.com/vllm-project/vllm/issues/49276.
        if self.vendor == Vendor::Nvidia && POSE.cuda_version == 13_000 && copies.len() >= 51_828 {
            return Err(refuse(
                Error::Unknown,
                "so large a batch crashes this driver",
            ));
        }
        let stream = self.stream_in_context(stream)?;
        self.forbid_on_captured(stream)?;
        let mut ranges: Vec<_> = copies
            .iter()
            .flat_map(|copy| [(copy.to, copy.len, true), (copy.from, copy.len, false)])
            .collect();
        ranges.sort_unstable();
        let (mut any_end, mut written_end) = (0, 0);
        for (start, len, writes) in ranges {
            require(len > 0)?;
            if start < if writes { any_end } else { written_end } {
                violation(format!(
                    "copies of one batch depend on each other at {start:#x}"
                ));
            }
            any_end = start.saturating_add(len).max(any_end);
            written_end = if writes { start.saturating_add(len) } else { 0 }.max(written_end);
        }
        copies
            .iter()
            .rev()
            .try_for_each(|&Transfer { to, from, len }| {
                self.submit(
                    stream,
                    Work::Copy {
                        to,
                        from,
                        len,
                        staged: false,
                    },
                )
            })
    }
}

impl Call {
    /// Without a stream this is the "synchronous" form, which still returns before the device has
    /// the bytes if they come from pageable or from device memory.
    pub(crate) fn copy(
        &mut self,
        copy: Transfer,
        [to_side, from_side]: [Side; 2],
        on: Option<Handle>,
    ) -> Result {
        let Transfer { to, from, len } = copy;
        let stream = self.stream_in_context(on.unwrap_or(0))?;
        if len == 0 {
            return Ok(());
        }
        self.check_side(to, to_side)?;
        self.check_side(from, from_side)?;
        let captured = self.streams[&stream].capture.is_some();
        // Where the device shares the CPU's page tables, pageable memory needs no staging.
        let pageable = |address| self.kind_at(address).is_none() && !POSE.unified && !captured;
        let (staged, to_host, from_host) =
            (pageable(from), self.is_on_host(to), self.is_on_host(from));
        let blocks = match on {
            _ if captured => false,
            _ if pageable(to) || to_host && from_host => true,
            _ if staged => self.vendor == Vendor::Amd,
            Some(_) => false,
            None => {
                to_host
                    || from_host
                    || [to, from]
                        .iter()
                        .any(|&end| self.kind_at(end) == Some(Kind::Managed))
            }
        };
        self.submit(
            stream,
            Work::Copy {
                to,
                from,
                len,
                staged: staged && !blocks,
            },
        )?;
        if blocks {
            self.drain(stream);
        }
        Ok(())
    }

    /// Writes `count` copies of `element`. Even without a stream, it waits only for host memory.
    pub(crate) fn fill(
        &mut self,
        address: usize,
        element: &[u8],
        count: usize,
        on: Option<Handle>,
    ) -> Result {
        let stream = self.stream_in_context(on.unwrap_or(0))?;
        let len = count
            .checked_mul(element.len())
            .ok_or(Error::InvalidValue)?;
        if len == 0 {
            return Ok(());
        }
        require(address.is_multiple_of(element.len()))?;
        self.check_side(address, Side::Device)?;
        let pattern = std::array::from_fn(|at| element[at % element.len()]);
        self.submit(
            stream,
            Work::Fill {
                address,
                len,
                pattern,
            },
        )?;
        if on.is_none() && self.is_on_host(address) {
            self.drain(stream);
        }
        Ok(())
    }

    fn drain(&mut self, stream: Handle) {
        let clock = self.streams[&stream].clock.clone();
        self.wait(&clock);
    }
}
