//! The disk backend and its storage types, on the file system of the build folder.

mod awaiting;
mod child;
mod contract;
mod exercise;
mod failures;
mod fallbacks;
mod files;
mod kernel;
mod processes;
#[cfg(feature = "safetensors")]
mod safetensors;
mod transfers;
