//! What can be tested on any machine, whatever its nodes.

mod captures;
mod topology;
