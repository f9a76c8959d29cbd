//! What this host offers a rank.

pub mod cores;
#[allow(unsafe_code)]
pub mod exit;
pub mod memory;
