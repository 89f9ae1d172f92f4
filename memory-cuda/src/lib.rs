//! NVIDIA device, pinned and unified memory.
