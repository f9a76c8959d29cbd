//! When a wait spins, yields or sleeps.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::sync::use_full_fences;

/// Polls before the first yield: some tens of microseconds.
const SPINS: u32 = 1000;

/// A yield that takes this long gave the core to a process that does not yield.
const TIME_SLICE: Duration = Duration::from_millis(1);

pub struct WaitPolicy {
    pub spins: u32,
    /// The longest that a yield takes if only the job's own ranks share the core.
    ordinary_yield: Duration,
    created: Instant,
    /// Until when waits sleep instead of yielding, in microseconds from `created`.
    sleep_until: AtomicU64,
    /// Until when another slow yield counts as a repeat.
    repeat_until: AtomicU64,
}

impl WaitPolicy {
    /// The policy of a rank that has `share` of a core.
    pub fn new(oversubscribed: bool, share: f64) -> Self {
        if oversubscribed {
            use_full_fences();
        }
        Self {
            // Where ranks outnumber cores, spinning only keeps the awaited rank from running.
            spins: if oversubscribed { 0 } else { SPINS },
            ordinary_yield: TIME_SLICE.mul_f64((0.125 / share).max(1.0)),
            created: Instant::now(),
            sleep_until: AtomicU64::new(0),
            repeat_until: AtomicU64::new(0),
        }
    }

    pub fn may_yield(&self, now: Instant) -> bool {
        self.microseconds(now) >= self.sleep_until.load(Relaxed)
    }

    /// A yield gives a busy process a whole time slice, while a sleeper is woken on time. So after
    /// two slow yields, waits sleep instead, for long enough that trying a yield again costs
    /// little.
    pub fn note_yield(&self, took: Duration, now: Instant) {
        if took > self.ordinary_yield {
            let is_repeat = self.microseconds(now - took) < self.repeat_until.load(Relaxed);
            let pause = if is_repeat { 20 * took.min(5 * TIME_SLICE) } else { Duration::ZERO };
            self.sleep_until.store(self.microseconds(now + pause), Relaxed);
            self.repeat_until.store(self.microseconds(now + pause + 2 * took), Relaxed);
        }
    }

    fn microseconds(&self, time: Instant) -> u64 {
        (time - self.created).as_micros() as u64
    }
}
