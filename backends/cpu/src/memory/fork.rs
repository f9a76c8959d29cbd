//! Cuts a forked child off from the job: its mappings turn private, and its calls fail.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::mapping::View;

static VIEWS: Mutex<Vec<View>> = Mutex::new(Vec::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Held across a fork, so that the child finds the list whole.
    static FORKING: Cell<Option<MutexGuard<'static, Vec<View>>>> = const { Cell::new(None) };
}

/// How many forks lie between this process and the one that first mapped a job.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub fn watch(view: &View) {
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks live as long as the process, and the child's makes only system calls.
    HOOKS.call_once(|| unsafe {
        nix::libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
    views().push(view.clone());
}

pub fn forget(view: &View) {
    views().retain(|other| other.address != view.address);
}

fn views() -> MutexGuard<'static, Vec<View>> {
    VIEWS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    let _ = FORKING.try_with(|held| held.set(Some(views())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let views = FORKING.try_with(Cell::take).ok().flatten();
    for view in views.iter().flat_map(|views| views.iter()) {
        // SAFETY: a view is listed only while its mapping lives.
        let _ = unsafe { view.make_private(view.whole()) };
    }
}
