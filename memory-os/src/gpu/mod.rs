//! What the CUDA and ROCm backends share.
