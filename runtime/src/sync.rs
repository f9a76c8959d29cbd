//! Fences and futexes. The loom tests replace this module.

use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
pub use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, futex, membarrier};

/// Set when ranks outnumber cores. They then sleep so often that a `membarrier` for each sleep
/// would cost more than a full fence for each signal.
static SLEEPS_OFTEN: AtomicBool = AtomicBool::new(false);

/// Acts as a full fence against a [`heavy_fence`] in any rank, and costs next to nothing.
#[inline(always)]
pub fn light_fence() {
    if SLEEPS_OFTEN.load(Ordering::Relaxed) {
        fence(Ordering::SeqCst)
    } else {
        compiler_fence(Ordering::SeqCst)
    }
}

/// Forces a full fence on every running rank. If the kernel refuses, a lost wake-up only lasts
/// until the sleep times out.
pub fn heavy_fence() {
    let _ = membarrier(MembarrierCommand::GlobalExpedited);
}

/// Makes every [`light_fence`] of this process a full one, so that its peers need no heavy ones.
pub fn use_full_fences() {
    SLEEPS_OFTEN.store(true, Ordering::SeqCst);
}

/// Lets other ranks' [`heavy_fence`] reach this process.
pub fn accept_heavy_fences() {
    let _ = membarrier(MembarrierCommand::RegisterGlobalExpedited);
}

/// Sleeps while `word` is `expected`. The caller looks again however the sleep ends.
pub fn sleep_on(word: &AtomicU32, expected: u32, longest: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), expected, longest.try_into().ok().as_ref());
}

/// Wakes the sleepers of every process.
pub fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
