//! Ending the whole job: on an error that cannot be returned, or by `shmem_global_exit`.
//!
//! Either fails the world. A global exit's reason carries its status to the other PEs.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::libc;
use nix::sys::signal::SigSet;
use symcoll::{Cause, Context, Error, Result};
use symcoll_core::log;

use super::{Pe, or_end, symcoll_routine};

const GLOBAL_EXIT: &str = "shmem_global_exit with status ";
/// How soon a PE that makes no calls hears of a global exit.
const PERIOD: Duration = Duration::from_millis(50);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

pub fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

/// Says what went wrong, and fails the world so that no PE goes on for long.
#[cold]
pub fn report(routine: symcoll_routine, error: &Error) {
    let message = routine.says(error);
    let Some(Pe { world, .. }) = Pe::get() else { return eprintln!("symcoll: {message}") };
    obey_global_exit(&world.team);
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

fn obey_global_exit(world: &Context) {
    if let Err(error) = world.check()
        && let Some(Cause::Aborted { reason, .. }) = error.cause()
        && let Some(Ok(status)) = reason.strip_prefix(GLOBAL_EXIT).map(str::parse)
    {
        exit(status)
    }
}

/// C allows only one call of `exit`, but other threads and exit handlers may come here too.
fn exit(status: c_int) -> ! {
    thread_local!(static IS_EXITING: Cell<bool> = const { Cell::new(false) });
    // SAFETY: one thread runs the exit handlers, once.
    unsafe {
        if IS_EXITING.replace(true) {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(status)
        }
        while HAS_BEGUN.swap(true, SeqCst) {
            thread::park();
        }
        libc::exit(status)
    }
}

/// A thread that obeys a global exit while the program computes. Dropping it ends the thread.
pub struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub fn start(world: Context) -> Result<Self> {
        let (stop, stopped) = channel();
        let thread = thread::Builder::new().name("symcoll-shmem".into()).spawn(move || {
            // The program's handlers belong on the program's threads.
            let _ = SigSet::all().thread_block();
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                obey_global_exit(&world);
            }
        });
        let lacking = |error| Error::Exhausted(format!("cannot start 1 more thread: {error}"));
        thread.map(|thread| Self(Some((stop, thread)))).map_err(lacking)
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
