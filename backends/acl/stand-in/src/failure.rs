//! Tasks that fail as they run. The whole process counts as one context.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::call::{DRIVER_ERROR, Failure, Result};
use crate::ledger;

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

/// Makes every stream stop at the first failed task.
pub fn stop_on_failure() {
    STOPS_ON_FAILURE.store(true, SeqCst);
}
