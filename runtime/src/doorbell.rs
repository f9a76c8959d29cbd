//! Sleeping without losing a wake-up, and without a fence on the signalling path.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use crate::sync::{AtomicU32, fence, heavy_fence, light_fence, sleep_on, wake_all};

/// A futex word that is odd while someone may be asleep on it.
///
/// A writer stores and then checks for sleepers; a sleeper marks the word and then checks for the
/// store. With a fence between the two steps on each side, at least one sees the other.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    /// Wakes them. Call it after the store that they may be waiting for.
    #[inline(always)]
    pub fn ring(&self) {
        light_fence();
        let state = self.0.load(Relaxed);
        if state % 2 == 1 {
            self.wake(state);
        }
    }

    #[cold]
    fn wake(&self, state: u32) {
        // If several writers get here, only the one that clears the mark makes the system call.
        if self.0.compare_exchange(state, state.wrapping_add(1), Release, Relaxed).is_ok() {
            wake_all(&self.0);
        }
    }

    /// Sleeps until the doorbell rings or `longest` has passed, unless `is_ready`, whose answer it
    /// returns. If `writers_fence`, they use full fences, and this needs no `membarrier`.
    pub fn sleep(
        &self,
        longest: Duration,
        writers_fence: bool,
        is_ready: impl FnOnce() -> bool,
    ) -> bool {
        let armed = self.0.fetch_or(1, Acquire) | 1;
        if writers_fence {
            fence(SeqCst)
        } else {
            heavy_fence()
        }
        let is_ready = is_ready();
        if !is_ready {
            sleep_on(&self.0, armed, longest);
        }
        is_ready
    }
}
