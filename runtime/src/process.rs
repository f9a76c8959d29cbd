//! One rank's entry in its host's process table.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::libc::FUTEX_OWNER_DIED;

use crate::Doorbell;
use crate::host::cores;

#[repr(C)]
pub struct ProcessEntry {
    /// The robust futex that the kernel marks when the rank dies.
    pub futex: AtomicU32,
    pub closed: AtomicU32,
    pid: AtomicU32,
    /// The offset of its part of the world team's block.
    pub world: AtomicU64,
    pub first_cache: AtomicU64,
    /// The cores that it may use, a bit each.
    cores: [AtomicU64; 16],
    /// Rung by whoever changes this rank's windows or FIFOs.
    pub doorbell: Doorbell,
}

impl ProcessEntry {
    pub fn has_ended(&self) -> bool {
        self.futex.load(Acquire) & FUTEX_OWNER_DIED != 0
    }

    pub fn has_closed(&self) -> bool {
        self.closed.load(Acquire) != 0
    }

    pub fn pid(&self) -> u32 {
        self.pid.load(Relaxed)
    }

    pub fn fill(&self, world: usize, first_cache: usize) {
        self.pid.store(std::process::id(), Relaxed);
        self.world.store(world as u64, Relaxed);
        self.first_cache.store(first_cache as u64, Relaxed);
        for core in cores::allowed() {
            self.cores[core / 64].fetch_or(1 << (core % 64), Relaxed);
        }
    }

    pub fn allowed_cores(&self) -> Vec<usize> {
        let is_allowed = |core: &usize| self.cores[core / 64].load(Relaxed) >> (core % 64) & 1 == 1;
        (0..self.cores.len() * 64).filter(is_allowed).collect()
    }
}
