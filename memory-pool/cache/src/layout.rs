//! Where the layers of a block lie in a tier.

/// How the blocks of a tier in memory are arranged. A disk is always laid out by block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockLayout {
    /// `[block][layer]`: a block is one range, which moves in one copy.
    #[default]
    ByBlock,
    /// `[layer][block]`: a layer is one array of all blocks, as most attention kernels expect.
    ByLayer,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) layers: usize,
    pub(crate) layer_size: usize,
}

impl Shape {
    pub(crate) fn block_size(self) -> usize {
        self.layers * self.layer_size
    }
}

/// The distances between neighbouring blocks and between neighbouring layers of one tier.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strides {
    pub(crate) block: usize,
    layer: usize,
    /// Whether a block is one range.
    pub(crate) is_whole: bool,
}

impl Strides {
    pub(crate) fn new(shape: Shape, layout: BlockLayout, slots: usize) -> Self {
        let (block, layer) = match layout {
            BlockLayout::ByBlock => (shape.block_size(), shape.layer_size),
            BlockLayout::ByLayer => (shape.layer_size, shape.layer_size * slots),
        };
        Self {
            block,
            layer,
            is_whole: block == shape.block_size(),
        }
    }

    pub(crate) fn offset(self, slot: u32, layer: usize) -> usize {
        slot as usize * self.block + layer * self.layer
    }
}
