//! Exits this process when the job ends, after an error or a `shmem_global_exit` on any PE.
//!
//! Both abort the world team. A global exit puts its status in the abort's reason, where the other
//! PEs read it.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::libc;
use symcoll::{Cause, Context, Result};
use symcoll_core::{log, spawn_quietly};

pub const GLOBAL_EXIT: &str = "shmem_global_exit with status ";
/// How often the watcher thread checks whether the world has failed.
const PERIOD: Duration = Duration::from_millis(50);

/// After an error elsewhere, the watcher waits this many periods, so that the program can report the
/// error from a call of its own and run its exit handlers.
const GRACE_PERIODS: usize = 40;

thread_local!(pub static IS_EXITING: Cell<bool> = const { Cell::new(false) });

/// The status of a global exit, if there has been one.
pub fn global_status(world: &Context) -> Option<c_int> {
    let error = world.check().err()?;
    let Cause::Aborted { reason, .. } = error.cause()? else { return None };
    reason.strip_prefix(GLOBAL_EXIT)?.parse().ok()
}

/// C allows only one call of `exit`, but other threads and exit handlers may come here too.
pub fn exit(status: c_int) -> ! {
    if IS_EXITING.replace(true) {
        exit_without_handlers(status)
    }
    claim_exit();
    // SAFETY: one thread runs the exit handlers, once.
    unsafe { libc::exit(status) }
}

/// Lets the first thread that calls it go on to exit, and blocks any other for ever.
fn claim_exit() {
    static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
    while IS_CLAIMED.swap(true, SeqCst) {
        thread::park();
    }
}

fn exit_without_handlers(status: c_int) -> ! {
    // SAFETY: null means every stream.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// The program is still running when this exits, so it skips the exit handlers, which could destroy
/// objects that are in use.
fn watch(world: &Context, stopped: &Receiver<()>) {
    let mut grace = 0..GRACE_PERIODS;
    while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        let (Err(error), status) = (world.check(), global_status(world)) else { continue };
        if status.is_some() || grace.next().is_none() {
            claim_exit();
            if status.is_none() {
                log::fatal(world.rank(), format_args!("{error}"));
            }
            exit_without_handlers(status.unwrap_or(1));
        }
    }
}

/// A thread that exits this PE when the job ends, even if it makes no calls. Dropping it stops the thread.
pub struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub fn start(world: Context) -> Result<Self> {
        let (stop, stopped) = channel();
        spawn_quietly("shmem", move || watch(&world, &stopped))
            .map(|thread| Self(Some((stop, thread))))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}
