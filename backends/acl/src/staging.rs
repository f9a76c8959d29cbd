//! The layout of each rank's staging memory for collectives: flags, then eager buffers, then slots.

use symcoll_core::executor::{LINE, QUEUE_DEPTH, SLOTS, Stage};
use symcoll_device::MAX_RANKS;

/// Bytes in an eager buffer or a slot. Each chunk costs several runtime calls, so they are large.
pub const CHUNK: usize = 8 << 20;

/// Bytes of flags: a cache line for each rank, to which that rank writes its [`progress`].
const FLAGS: usize = MAX_RANKS * LINE;
pub(crate) const FLAG_WORDS: usize = FLAGS / size_of::<u64>();

/// Bytes in all.
pub const STAGING: usize = FLAGS + (QUEUE_DEPTH + SLOTS) * CHUNK;

pub(crate) fn flag(writer: usize) -> u64 {
    (writer * LINE) as u64
}

pub(crate) fn eager(call: u64) -> u64 {
    (FLAGS + call as usize % QUEUE_DEPTH * CHUNK) as u64
}

pub(crate) const FIRST_SLOT: u64 = (FLAGS + QUEUE_DEPTH * CHUNK) as u64;

/// What a flag holds. It only grows, and waits compare by difference, so it may wrap.
pub(crate) fn progress(call: u64, stage: Stage) -> u64 {
    call << 32 | u64::from(stage)
}
