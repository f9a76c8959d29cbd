//! What this host offers a rank.

pub mod cores;
pub mod memory;
