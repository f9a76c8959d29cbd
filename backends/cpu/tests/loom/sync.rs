//! The machine, as loom models it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    /// The kernel's queue of sleepers. One serves all words, since a sleep may end early.
    static ref FUTEX: (Mutex<()>, Condvar) = Default::default();
}

/// `membarrier` promises that this pair acts as two full fences.
pub fn light_fence() {
    fence(SeqCst);
}

pub fn heavy_fence() {
    fence(SeqCst);
}

pub fn sleep_on(word: &AtomicU32, expected: u32, _: Duration) {
    let queue = FUTEX.0.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(FUTEX.1.wait(queue));
    }
}

pub fn wake_all(_: &AtomicU32) {
    let _queue = FUTEX.0.lock().unwrap();
    FUTEX.1.notify_all();
}
