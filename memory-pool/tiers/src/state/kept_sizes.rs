//! How much room the kept buffers take, and how much more they need to be swapped back in.

/// The sizes of the kept buffers, in constant space.
pub(crate) struct KeptSizes {
    pub(crate) bytes: usize,
    /// For each power of two: how many there are, and bounds on their sizes.
    classes: [(usize, usize, usize); usize::BITS as usize],
    occupied: usize,
}

impl Default for KeptSizes {
    fn default() -> Self {
        Self {
            bytes: 0,
            classes: [(0, 0, 0); _],
            occupied: 0,
        }
    }
}

impl KeptSizes {
    pub(super) fn add(&mut self, size: usize) {
        let Some(class) = size.checked_ilog2() else {
            return;
        };
        self.bytes += size;
        self.occupied |= 1 << class;
        let class = &mut self.classes[class as usize];
        *class = match *class {
            (0, ..) => (1, size, size),
            (count, least, most) => (count + 1, least.min(size), most.max(size)),
        };
    }

    pub(super) fn remove(&mut self, size: usize) {
        let Some(class) = size.checked_ilog2() else {
            return;
        };
        self.bytes -= size;
        self.classes[class as usize].0 -= 1;
        if self.classes[class as usize].0 == 0 {
            self.occupied &= !(1 << class);
        }
    }

    /// The free space without which full tiers could not swap one of these buffers, or one of
    /// `new`, back in. With mixed sizes it may be split between two tiers.
    pub(crate) fn swap_headroom(&self, new: impl Iterator<Item = usize>) -> usize {
        let classes = [self.occupied.trailing_zeros(), self.occupied.max(1).ilog2()];
        let classes = classes.into_iter().filter(|_| self.occupied != 0);
        let known = classes.flat_map(|class| {
            let (_, least, most) = self.classes[class as usize];
            [least, most]
        });
        let bounds = |(least, most): (usize, usize), size: usize| (least.min(size), most.max(size));
        match known.chain(new).fold((usize::MAX, 0), bounds) {
            (least, most) if least == most => most,
            (_, most) => most.saturating_mul(2),
        }
    }
}
