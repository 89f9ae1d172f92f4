//! Tensors.

use crate::MemoryDescriptor;

/// Describes a region as an n-dimensional array.
pub trait TensorDescriptor: MemoryDescriptor {
    /// The extent of each dimension.
    fn shape(&self) -> &[usize];
    /// The step of each dimension, in elements.
    fn stride(&self) -> &[usize];
    /// The bytes of one element.
    fn element_size(&self) -> usize;
}
