//! Tasks that fail as they run. The whole process counts as one context.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::call::{DRIVER_ERROR, Failure, Result, call, require};
use crate::ledger;
use crate::registry::Handle;
use crate::stream::Stream;

static STOPS_ON_FAILURE: AtomicBool = AtomicBool::new(false);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether the next task is to run. By default a stream skips only the task that fails.
pub fn next_task_runs() -> bool {
    let fails = ledger::count_call_and_inject("task");
    HAS_FAILED.fetch_or(fails, SeqCst);
    !fails && !has_stopped()
}

pub fn has_stopped() -> bool {
    STOPS_ON_FAILURE.load(SeqCst) && HAS_FAILED.load(SeqCst)
}

/// What a synchronising call reports.
pub fn task_outcome() -> Result {
    if HAS_FAILED.load(SeqCst) {
        Err(Failure::blameless(DRIVER_ERROR, "a task has failed"))
    } else {
        Ok(())
    }
}

/// What any call that uses the context's streams reports.
pub fn context_outcome() -> Result {
    if has_stopped() { task_outcome() } else { Ok(()) }
}

#[unsafe(no_mangle)]
extern "C" fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> c_int {
    static SET: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
    call("aclrtSetStreamFailureMode", || {
        let (stream, mut set) = (Stream::get(stream)?, SET.lock().unwrap());
        require!(mode <= 1, "{mode} is not a failure mode");
        let is_same = |other: &Stream| std::sync::Arc::ptr_eq(&other.queue, &stream.queue);
        require!(!set.iter().any(is_same), "a stream's mode may be set only once");
        set.push(stream);
        STOPS_ON_FAILURE.fetch_or(mode == 1, SeqCst);
        Ok(())
    })
}
