//! The memory that each member keeps for a team: its state, its ring, its slots and its pipes.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use symcoll_core::limits::MAX_RANKS;
use symcoll_core::steps::{LINE, RING_DEPTH, SLOTS, tile_capacity};

use crate::memory::Releases;
use crate::protocol::{Cursor, Doorbell, Entry};

/// What a member keeps for a team of up to 64 ranks, less what records its holders.
const BUDGET: usize = (1 << 20) - size_of::<Releases>();

/// The start of a member's memory.
#[repr(C)]
pub struct Member {
    /// Only rank 0's is used: zero, or one more than the rank that holds the first failure.
    pub verdict: AtomicU32,
    /// The flags below.
    pub flags: AtomicU32,
    /// In a shrink: zero, the offset of its part of the new team, or [`Member::EVICTED`].
    pub successor: AtomicU64,
    /// Rung whenever this member signals.
    pub doorbell: Doorbell,
    /// The failure that this member found, encoded.
    pub failure: [AtomicU8; 1920],
    /// The latest call in which it began to write its peers' outputs. Peers read this only after a
    /// failure, so the line stays in this member's cache.
    pub direct_call: AtomicU64,
    /// In a slow collective, the ranks that it is waiting for, a bit each.
    pub awaited: [AtomicU64; MAX_RANKS / 64],
    /// When it last wrote `awaited`, in milliseconds since 1970, or zero if it is not waiting.
    pub awaited_at: AtomicU64,
}

impl Member {
    /// It will make no more collective calls.
    pub const RETIRED: u32 = 1;
    /// It will do nothing more on this team.
    pub const LEFT: u32 = 2;
    /// It dropped the team in a panic.
    pub const PANICKED: u32 = 4;
    /// It has seen the team's failure, and neither touches a peer's buffer nor trusts a peer's signal again.
    pub const HALTED: u32 = 8;

    /// It left by closing the team.
    pub const CLOSED: u32 = 16;

    /// In place of an offset: it will not be in the new team.
    pub const EVICTED: u64 = u64::MAX;
}

/// The start of a pipe, which lies in its writer's memory.
#[repr(C)]
pub struct PipeEnds {
    pub written: Cursor,
    pub released: Cursor,
}

/// Offsets within a member's memory.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Bytes in a packet or slot.
    pub tile: usize,
    /// Bytes from one entry of the ring to the next. Each is followed by a packet and by notes.
    entry_stride: usize,
    pub slots: usize,
    pipes: usize,
    /// Bytes that a pipe holds.
    pub pipe_capacity: usize,
    pub bytes: usize,
}

impl Layout {
    pub fn new(size: usize) -> Self {
        let tile = tile_capacity(size);
        let notes = (size + 2) * size_of::<u64>();
        let entry_stride = (size_of::<Entry>() + tile + notes).next_multiple_of(2 * LINE);
        let slots = size_of::<Member>() + RING_DEPTH * entry_stride;
        let pipes = slots + SLOTS * tile;
        let pipe_bytes =
            (BUDGET.saturating_sub(pipes) / size / LINE * LINE).clamp(2 << 10, 128 << 10);
        let pipe_capacity = pipe_bytes - size_of::<PipeEnds>();
        Self { tile, entry_stride, slots, pipes, pipe_capacity, bytes: pipes + size * pipe_bytes }
    }

    #[inline(always)]
    pub fn entry(&self, call: u64) -> usize {
        size_of::<Member>() + call as usize % RING_DEPTH * self.entry_stride
    }

    /// The ends of the pipe to `reader`, which its bytes follow.
    #[inline]
    pub fn pipe(&self, reader: usize) -> usize {
        self.pipes + reader * (size_of::<PipeEnds>() + self.pipe_capacity)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn up_to_64_ranks_keep_one_mebibyte_each() {
        assert!((1..=64).all(|size| super::Layout::new(size).bytes <= super::BUDGET));
    }
}
