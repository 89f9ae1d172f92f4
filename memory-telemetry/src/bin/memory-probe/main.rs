//! Shows memory.
fn main() {}
