//! What the conformance suite and the fault tests share.

pub mod backend;
pub mod job;
pub mod network;
pub mod oracle;
pub mod random;
