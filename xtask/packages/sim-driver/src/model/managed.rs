//! Advice and prefetching for managed memory. Hints are kept for a whole allocation.

use super::{Driver, Handle, Kind, Ordinal, Work};
use crate::error::{Error, Result, require};

/// The ordinals that both vendors use for the CPU and for no place at all.
#[doc(alias = "CU_DEVICE_CPU", alias = "hipCpuDeviceId")]
pub(crate) const HOST: Ordinal = -1;
#[doc(alias = "CU_DEVICE_INVALID", alias = "hipInvalidDeviceId")]
pub(crate) const NOWHERE: Ordinal = -2;

#[derive(Default)]
pub(crate) struct Hints {
    pub(crate) read_mostly: bool,
    pub(crate) coarse_grained: bool,
    pub(crate) preferred: Option<Ordinal>,
    pub(crate) accessed_by: Option<Ordinal>,
    pub(crate) last_prefetch: Option<Ordinal>,
}

#[derive(Clone, Copy)]
pub(crate) enum Advice {
    ReadMostly(bool),
    CoarseGrained(bool),
    Prefer(Option<Ordinal>),
    AccessedBy(Ordinal, bool),
}

impl Driver {
    pub(crate) fn hints(&mut self, address: usize, len: usize) -> Result<&mut Hints> {
        let start = self.find(address).ok_or(Error::InvalidValue)?.start;
        let found = self
            .allocations
            .get_mut(&start)
            .ok_or(Error::InvalidValue)?;
        require(found.kind == Kind::Managed && len > 0 && len <= found.range().end - address)?;
        Ok(&mut found.hints)
    }

    pub(crate) fn advise(&mut self, address: usize, len: usize, advice: Advice) -> Result {
        if let Advice::Prefer(Some(place)) | Advice::AccessedBy(place, _) = advice
            && place != HOST
        {
            self.device(place)?;
        }
        let hints = self.hints(address, len)?;
        match advice {
            Advice::ReadMostly(on) => hints.read_mostly = on,
            Advice::CoarseGrained(on) => hints.coarse_grained = on,
            Advice::Prefer(place) => hints.preferred = place,
            Advice::AccessedBy(place, on) => hints.accessed_by = on.then_some(place),
        }
        Ok(())
    }

    pub(crate) fn prefetch(
        &mut self,
        address: usize,
        len: usize,
        to: Ordinal,
        stream: Handle,
    ) -> Result {
        if to != HOST {
            self.device(to)?;
        }
        let stream = self.stream(stream)?;
        self.hints(address, len)?.last_prefetch = Some(to);
        self.submit(stream, Work::Prefetch { address, len })
    }
}
