//! File-backed memory with direct I/O.
