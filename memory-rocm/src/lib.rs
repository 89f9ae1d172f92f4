//! AMD device, pinned and managed memory through HIP.
