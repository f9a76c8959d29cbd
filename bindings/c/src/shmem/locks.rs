//! Locks.

use std::ffi::{CStr, c_int, c_long};

use symcoll::raw::{Span, WindowOffset};
use symcoll::{DType, Error, Result, Tickets};
use symcoll_core::lock;

use super::errors::run;

/// Runs `call`, which returns whether this PE holds the lock afterwards. If `is_held`, the PE must
/// hold it before.
unsafe fn on_lock(
    routine: &'static CStr,
    word: *mut c_long,
    is_held: bool,
    call: impl FnOnce(&Tickets) -> Result<bool>,
) -> bool {
    run(routine, |pe| {
        // SAFETY: the C contract.
        let place = unsafe { WindowOffset::of("lock", Span::new("lock", word, 1, DType::I64)?) }?;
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
    // SAFETY: the C contract.
    unsafe { on_lock(c"shmem_set_lock", lock, false, |tickets| tickets.acquire().map(|()| true)) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_test_lock(lock: *mut c_long) -> c_int {
    // SAFETY: the C contract.
    (!unsafe { on_lock(c"shmem_test_lock", lock, false, |tickets| tickets.try_acquire()) }).into()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_clear_lock(lock: *mut c_long) {
    // SAFETY: the C contract.
    unsafe {
        on_lock(c"shmem_clear_lock", lock, true, |tickets| tickets.release().map(|()| false))
    };
}
