//! How a rank's waits treat the core that it may be sharing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::sync::use_full_fences;

/// Looks before the first yield: some tens of microseconds.
const SPINS: u32 = 1000;

/// A yield that takes this long went to a process that does not yield back.
const TIME_SLICE: Duration = Duration::from_millis(1);

pub struct WaitPolicy {
    pub spins: u32,
    /// The longest yield that the job's own ranks explain.
    ordinary_yield: Duration,
    created: Instant,
    /// Until when waits sleep instead of yielding, in microseconds from `created`.
    wary_until: AtomicU64,
    /// Until when one more slow yield is no accident.
    suspicious_until: AtomicU64,
}

impl WaitPolicy {
    /// For a rank that has `share` of a core, in a job that is `oversubscribed` or not.
    pub fn new(oversubscribed: bool, share: f64) -> Self {
        if oversubscribed {
            use_full_fences();
        }
        Self {
            // Where ranks outnumber cores, spinning only keeps the awaited rank from running.
            spins: if oversubscribed { 0 } else { SPINS },
            ordinary_yield: TIME_SLICE.mul_f64((0.125 / share).max(1.0)),
            created: Instant::now(),
            wary_until: AtomicU64::new(0),
            suspicious_until: AtomicU64::new(0),
        }
    }

    pub fn may_yield(&self, now: Instant) -> bool {
        self.microseconds(now) >= self.wary_until.load(Relaxed)
    }

    /// Each yield hands a busy neighbour a whole time slice, while a sleeper is woken on time.
    /// So after two slow yields, waits sleep for long enough that trying again costs little.
    pub fn note_yield(&self, took: Duration, now: Instant) {
        if took > self.ordinary_yield {
            let is_repeat = self.microseconds(now - took) < self.suspicious_until.load(Relaxed);
            let pause = if is_repeat { 20 * took.min(5 * TIME_SLICE) } else { Duration::ZERO };
            self.wary_until.store(self.microseconds(now + pause), Relaxed);
            self.suspicious_until.store(self.microseconds(now + pause + 2 * took), Relaxed);
        }
    }

    fn microseconds(&self, time: Instant) -> u64 {
        (time - self.created).as_micros() as u64
    }
}
