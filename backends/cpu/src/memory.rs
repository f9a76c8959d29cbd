//! The shared memory that each member keeps for a team: its call queue, its slots and its FIFOs.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use symcoll_core::executor::{LINE, QUEUE_DEPTH, SLOTS, chunk_capacity};
use symcoll_runtime::memory::{BLOCK_OVERHEAD, Region, Shared};
use symcoll_runtime::{Group, Member};

use crate::protocol::{Cursor, Entry};

/// What a member keeps for a team of up to 64 ranks.
const BUDGET: usize = (1 << 20) - BLOCK_OVERHEAD;

/// The start of a FIFO, which lies in its writer's memory.
#[repr(C)]
pub struct FifoEnds {
    pub written: Cursor,
    pub released: Cursor,
}

// SAFETY: every field is an atomic integer.
unsafe impl Shared for FifoEnds {}
// SAFETY: as above.
unsafe impl Shared for Entry {}

/// The bytes that each member keeps for a team that has `size` members on its host.
pub fn team_bytes(size: usize) -> usize {
    Layout::new(size).fifo(size)
}

/// Offsets within a member's memory.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Bytes in an eager buffer or a slot.
    pub chunk: usize,
    /// Bytes from one entry of the call queue to the next. Each is followed by an eager buffer, and
    /// then by metadata.
    entry_stride: usize,
    pub slots: usize,
    /// Bytes that a FIFO holds.
    pub fifo_capacity: usize,
}

impl Layout {
    fn new(size: usize) -> Self {
        let (chunk, metadata) = (chunk_capacity(size), (size + 2) * size_of::<u64>());
        let entry_stride = (size_of::<Entry>() + chunk + metadata).next_multiple_of(2 * LINE);
        let slots = size_of::<Member>() + QUEUE_DEPTH * entry_stride;
        let spare = BUDGET.saturating_sub(slots + SLOTS * chunk);
        let fifo_bytes = (spare / size / LINE * LINE).clamp(2 << 10, 128 << 10);
        Self { chunk, entry_stride, slots, fifo_capacity: fifo_bytes - size_of::<FifoEnds>() }
    }

    #[inline(always)]
    pub fn entry(&self, call: u64) -> usize {
        size_of::<Member>() + call as usize % QUEUE_DEPTH * self.entry_stride
    }

    /// The ends of the FIFO to `reader`. Its bytes follow them.
    #[inline]
    pub fn fifo(&self, reader: usize) -> usize {
        self.slots + SLOTS * self.chunk + reader * (size_of::<FifoEnds>() + self.fifo_capacity)
    }
}

/// The memory of a team's members on this host, by local rank.
pub struct TeamMemory {
    pub group: Arc<Group>,
    pub layout: Layout,
}

impl TeamMemory {
    pub fn new(group: Arc<Group>) -> Self {
        Self { layout: Layout::new(group.local_size()), group }
    }

    #[inline(always)]
    pub fn of(&self, rank: usize) -> Region<'_> {
        // SAFETY: only this crate uses the memory, and it does so alike on every member.
        unsafe { self.group.control(rank) }
    }

    #[inline(always)]
    pub fn member(&self, rank: usize) -> &Member {
        self.of(rank).get(0)
    }

    #[inline(always)]
    pub fn entry(&self, rank: usize, call: u64) -> &Entry {
        self.of(rank).get(self.layout.entry(call))
    }

    /// The bytes that a buffer descriptor or a rendezvous handle from `rank` names.
    #[inline]
    pub fn lent(&self, rank: usize, range: Range<usize>) -> io::Result<Region<'_>> {
        // SAFETY: the owner's call returns only once its peers have signalled that they are done,
        // or after it has detached the pages. The checker proves this of every algorithm.
        unsafe { self.group.lent(rank, range) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn up_to_64_ranks_keep_one_mebibyte_each() {
        assert!((1..=64).all(|size| super::team_bytes(size) <= super::BUDGET));
    }
}
