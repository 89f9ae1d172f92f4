//! Traits and safe handles for host, GPU and disk memory.
