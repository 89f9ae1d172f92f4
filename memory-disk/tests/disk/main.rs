//! The disk backend and its storage types, on the file system of the build folder.

mod contract;
