//! Memory registration and transfers between processes through NIXL.
