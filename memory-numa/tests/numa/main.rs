//! What can be tested on any machine, whatever its nodes.

mod backend;
mod captures;
mod filtered;
mod seccomp;
mod topology;
