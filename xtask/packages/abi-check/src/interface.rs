//! A C interface, reduced to what two sides must agree on.

use std::collections::BTreeMap;

/// Fields that an older header has under another name, as (struct, ours, theirs).
pub(crate) const RENAMED: [(&str, &str, &str); 1] =
    [("hipPointerAttribute_t", "type", "memoryType")];

/// How a value is passed. Signedness is left out, since a C enum may have either.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    Void,
    Integer(usize),
    Float(usize),
    /// With the size of what it points to, where that is known.
    Pointer(Option<usize>),
    Record(usize),
}

impl Shape {
    /// We may hold an address as an integer or leave a pointer untyped, but never the reverse.
    fn fits(self, theirs: Shape) -> bool {
        match (self, theirs) {
            (Shape::Integer(size), Shape::Pointer(_)) => size == size_of::<usize>(),
            (Shape::Pointer(None), Shape::Pointer(_)) => true,
            _ => self == theirs,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Declaration {
    Constant(i128),
    /// The result, then the arguments.
    Function(Vec<Shape>),
    /// The size, and the offset and size of each named field.
    Layout(usize, BTreeMap<String, (usize, usize)>),
}

impl Declaration {
    pub(crate) fn fits(&self, theirs: &Self) -> bool {
        match (self, theirs) {
            (Self::Function(ours), Self::Function(theirs)) => {
                ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| a.fits(*b))
            }
            (Self::Layout(size, ours), Self::Layout(their_size, theirs)) => {
                size == their_size
                    && ours
                        .iter()
                        .all(|(name, place)| theirs.get(name) == Some(place))
            }
            _ => self == theirs,
        }
    }
}

/// Declarations under their vendors' names. One name may come more than once.
pub(crate) type Interface = Vec<(String, Declaration)>;
