//! The host's cores and memory, and the end of the process.

pub mod cores;
#[allow(unsafe_code)]
pub mod exit;
pub mod memory;
