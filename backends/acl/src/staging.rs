//! The symmetric memory that each member keeps for collectives: its flags, packets and slots.

use symcoll_core::executor::{LINE, QUEUE_DEPTH, SLOTS, Stage};
use symcoll_device::MAX_RANKS;

/// Bytes in a packet or a slot. Each tile costs several runtime calls, so they are large.
pub const CHUNK: usize = 8 << 20;

/// A cache line for each rank, in which that rank says how far it has come.
pub(crate) const FLAGS: usize = MAX_RANKS * LINE;

/// Bytes that a member keeps.
pub const STAGING: usize = FLAGS + (QUEUE_DEPTH + SLOTS) * CHUNK;

pub(crate) fn flag(writer: usize) -> u64 {
    (writer * LINE) as u64
}

pub(crate) fn packet(call: u64) -> u64 {
    (FLAGS + call as usize % QUEUE_DEPTH * CHUNK) as u64
}

pub(crate) const FIRST_SLOT: u64 = (FLAGS + QUEUE_DEPTH * CHUNK) as u64;

/// What a flag holds. It only grows, and waits compare by difference, so it may wrap.
pub(crate) fn progress(call: u64, stage: Stage) -> u64 {
    call << 32 | u64::from(stage)
}
