//! Ending the whole job: on an error that cannot be returned, or by `shmem_global_exit`.
//!
//! Either fails the world. A global exit's reason carries its status to the other PEs.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::libc;
use symcoll::{Cause, Context, Error, Result};
use symcoll_core::{log, spawn_quietly};

use super::{Pe, or_end, run, symcoll_routine};

const GLOBAL_EXIT: &str = "shmem_global_exit with status ";
/// How soon a PE that makes no calls hears of a global exit.
const PERIOD: Duration = Duration::from_millis(50);

/// How many periods a PE gets to meet the world's failure in a call of its own.
const PATIENCE: usize = 40;

thread_local!(static IS_EXITING: Cell<bool> = const { Cell::new(false) });

/// Runs a call that an exit handler may make to tidy up. If the job is ending, an error is dropped,
/// since failing would skip the remaining handlers.
#[inline(always)]
pub fn tidy(routine: &'static CStr, call: impl FnOnce(&Pe) -> Result<()>) {
    run(routine, |pe| call(pe).or_else(|error| if IS_EXITING.get() { Ok(()) } else { Err(error) }))
}

pub fn is_exiting() -> bool {
    IS_EXITING.get()
}

/// Says what went wrong, and fails the world so that no PE goes on for long.
#[cold]
pub fn report(routine: symcoll_routine, error: &Error) {
    let message = routine.says(error);
    let Some(Pe { world, .. }) = Pe::get() else { return eprintln!("symcoll: {message}") };
    if let Some(status) = global_status(&world.team) {
        exit(status)
    }
    log::line(world.team.rank(), format_args!("{message}"));
    world.team.abort(&message);
}

#[cold]
pub fn fail(routine: symcoll_routine, error: &Error) -> ! {
    // Standard error may be closed, which would make reporting panic.
    let _ = std::panic::catch_unwind(|| report(routine, error));
    exit(1)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_global_exit(status: c_int) -> ! {
    or_end(c"shmem_global_exit", || {
        Ok(Pe::get().map(|pe| pe.world.team.abort(&format!("{GLOBAL_EXIT}{status}"))))
    });
    exit(status)
}

/// The status of a global exit, if there has been one.
fn global_status(world: &Context) -> Option<c_int> {
    let error = world.check().err()?;
    let Cause::Aborted { reason, .. } = error.cause()? else { return None };
    reason.strip_prefix(GLOBAL_EXIT)?.parse().ok()
}

/// C allows only one call of `exit`, but other threads and exit handlers may come here too.
fn exit(status: c_int) -> ! {
    if IS_EXITING.replace(true) {
        exit_without_handlers(status)
    }
    claim_exit();
    // SAFETY: one thread runs the exit handlers, once.
    unsafe { libc::exit(status) }
}

/// Returns to the first thread that calls it, and to no other.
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

/// Ends the process while the program runs on, so no handler may destroy what that is using.
fn watch(world: &Context, stopped: &Receiver<()>) {
    let mut patience = 0..PATIENCE;
    while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        let (Err(error), status) = (world.check(), global_status(world)) else { continue };
        if status.is_some() || patience.next().is_none() {
            claim_exit();
            if status.is_none() {
                log::line(world.rank(), format_args!("{error}"));
            }
            exit_without_handlers(status.unwrap_or(1));
        }
    }
}

/// A thread that ends this PE with the job, even while it computes. Dropping it ends the thread.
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
