//! OpenSHMEM 1.6. A *PE* is a rank of the world. `shmem.h` makes the typed routines out of the few
//! `symcoll_shmem_` functions here, to which it passes each routine's name for messages.

mod collectives;
mod ending;
mod globals;
mod heap;
mod locks;
mod remote;
mod setup;
mod teams;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use symcoll::{Error, Result};

use self::ending::Watcher;
use self::globals::Globals;
use self::teams::Crew;
use crate::status::PANICKED;

/// The library's state, between its first initialisation and its last finalisation.
struct Pe {
    watcher: Watcher,
    globals: Globals,
    world: Crew,
    shared: Crew,
    /// The program's own teams, by handle. A destroyed one leaves `None`, so its handle is never reused.
    crews: Mutex<BTreeMap<usize, Box<Option<Crew>>>>,
    /// The addresses of the locks that it holds.
    locks: Mutex<BTreeSet<usize>>,
    /// Initialisations that have yet to be finalised.
    depth: AtomicUsize,
}

static PE: AtomicPtr<Pe> = AtomicPtr::new(std::ptr::null_mut());

/// What owns OpenSHMEM's allocations. No `symcoll_team` has this address.
const OWNER: usize = 1;

impl Pe {
    #[inline(always)]
    fn barrier(&self) -> Result<()> {
        let _call = self.world.team.begin_exclusive_call()?;
        self.world.team.barrier()
    }
    #[inline(always)]
    fn get<'a>() -> Option<&'a Self> {
        // SAFETY: only the last finalisation frees it, and no other call may be under way then.
        unsafe { PE.load(Acquire).as_ref() }
    }
}

/// A routine's name, as a string that lives as long as the program.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct symcoll_routine(*const c_char);

impl From<&'static CStr> for symcoll_routine {
    fn from(name: &'static CStr) -> Self {
        Self(name.as_ptr())
    }
}

impl symcoll_routine {
    #[cold]
    fn says(self, error: &Error) -> String {
        // SAFETY: the header passes `__func__`.
        format!("{}: {error}", unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

/// Runs `call`, and ends the job if it fails.
#[inline(always)]
fn or_end<R>(routine: impl Into<symcoll_routine>, call: impl FnOnce() -> Result<R>) -> R {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(error)) => ending::fail(routine.into(), &error),
        Err(_) => ending::fail(routine.into(), &Error::Invalid(PANICKED.into())),
    }
}

/// The same, for a call that needs the library initialised.
#[inline(always)]
fn run<'a, R>(routine: impl Into<symcoll_routine>, call: impl FnOnce(&'a Pe) -> Result<R>) -> R {
    or_end(
        routine,
        #[inline(always)]
        || {
            call(
                Pe::get().ok_or_else(|| {
                    Error::invalid(format_args!("shmem_init has not been called"))
                })?,
            )
        },
    )
}

/// The block with this `index`, among those that are `stride` bytes apart.
fn block(first: *const c_void, stride: isize, index: usize) -> *mut c_void {
    first.wrapping_byte_offset(stride.wrapping_mul(index as isize)).cast_mut()
}
