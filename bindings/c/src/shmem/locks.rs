//! Locks.

use std::ffi::{CStr, c_int, c_long};

use symcoll::{Error, Result, Tickets};
use symcoll_core::lock;

use super::run;
use crate::registry::Place;

/// Runs `call`, which says whether this PE then holds the lock. It must now, if `is_held`.
unsafe fn on_lock(
    routine: &'static CStr,
    word: *mut c_long,
    is_held: bool,
    call: impl FnOnce(&Tickets) -> Result<bool>,
) -> bool {
    run(routine, |pe| {
        // SAFETY: the caller vouches for the lock.
        let place = unsafe { Place::of("lock", word.cast(), size_of::<c_long>()) }?;
        if is_held && !lock(&pe.locks).remove(&word.addr()) {
            return Err(Error::Invalid("this PE does not hold the lock".into()));
        }
        let holds = call(&Tickets { context: &pe.world.team, words: &|rank| place.element(rank) })?;
        lock(&pe.locks).extend(holds.then_some(word.addr()));
        Ok(holds)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_set_lock(lock: *mut c_long) {
    // SAFETY: the caller vouches for the lock.
    unsafe { on_lock(c"shmem_set_lock", lock, false, |tickets| tickets.acquire().map(|()| true)) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_test_lock(lock: *mut c_long) -> c_int {
    // SAFETY: the caller vouches for the lock.
    (!unsafe { on_lock(c"shmem_test_lock", lock, false, |tickets| tickets.try_acquire()) }).into()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_clear_lock(lock: *mut c_long) {
    // SAFETY: the caller vouches for the lock.
    unsafe {
        on_lock(c"shmem_clear_lock", lock, true, |tickets| tickets.release().map(|()| false))
    };
}
