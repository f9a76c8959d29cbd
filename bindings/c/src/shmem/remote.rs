//! Transfers, signals, atomics, waits and ordering.

use std::ffi::{c_int, c_void};

use symcoll::{DType, Error, Result, Signal};
use symcoll_core::with_type;

use super::ending::tidy;
use super::teams::shmem_ctx_t;
use super::{block, run, symcoll_routine};
use crate::enums::{self, symcoll_cmp_t, symcoll_type_t, symcoll_update_t};
use crate::memory::{bytes_in, read};
use crate::one_sided::Peer;
use crate::registry::Place;
use crate::waits::{symcoll_query, wait_until};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_put(
    ctx: shmem_ctx_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    size: usize,
    pe: c_int,
    routine: symcoll_routine,
) {
    // SAFETY: the caller vouches for the pointers.
    run(routine, |own| unsafe {
        own.peer(ctx, pe)?.put(dest, source, count.saturating_mul(size), None)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_get(
    ctx: shmem_ctx_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    size: usize,
    pe: c_int,
    routine: symcoll_routine,
) {
    // SAFETY: the caller vouches for the pointers.
    run(routine, |own| unsafe {
        let bytes = bytes_in("target", dest, count, size)?;
        own.peer(ctx, pe)?
            .get(dest, source, bytes)
            .or_else(|error| own.globals.read_constant(dest, source, bytes).ok_or(error))
    })
}

/// `symcoll_shmem_put` or `symcoll_shmem_get`.
pub type symcoll_shmem_transfer = unsafe extern "C" fn(
    shmem_ctx_t,
    *mut c_void,
    *const c_void,
    usize,
    usize,
    c_int,
    symcoll_routine,
);

/// Strides count elements of `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_strided(
    transfer: symcoll_shmem_transfer,
    ctx: shmem_ctx_t,
    dest: *mut c_void,
    source: *const c_void,
    dst: isize,
    sst: isize,
    bsize: usize,
    nblocks: usize,
    size: usize,
    pe: c_int,
    routine: symcoll_routine,
) {
    let [dst, sst] = [dst, sst].map(|stride| stride.wrapping_mul(size as isize));
    for index in 0..nblocks {
        // SAFETY: the caller vouches for every block.
        unsafe {
            transfer(
                ctx,
                block(dest, dst, index),
                block(source, sst, index),
                bsize,
                size,
                pe,
                routine,
            )
        };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_put_signal(
    ctx: shmem_ctx_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    size: usize,
    sig_addr: *mut u64,
    signal: u64,
    sig_op: symcoll_update_t,
    pe: c_int,
    routine: symcoll_routine,
) {
    // SAFETY: the caller vouches for the pointers.
    run(routine, |own| unsafe {
        own.peer(ctx, pe)?.put(
            dest,
            source,
            count.saturating_mul(size),
            Some((sig_addr, enums::signal(sig_op, signal)?)),
        )
    })
}

/// Every operation of the standard works on the bits of a word of `size`. `fetch` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_atomic(
    ctx: shmem_ctx_t,
    dest: *const c_void,
    size: usize,
    update: symcoll_update_t,
    value: *const c_void,
    cond: *const c_void,
    fetch: *mut c_void,
    pe: c_int,
    routine: symcoll_routine,
) {
    // SAFETY: the caller vouches for the pointers.
    run(routine, |own| unsafe {
        let (peer @ Peer(context, rank), is_long) = (own.peer(ctx, pe)?, size == size_of::<u64>());
        // A signal needs neither a fence nor an answer from another host.
        let slot = || Place::of("element", dest, size);
        let outcome = match (fetch.is_null() && update < 2, is_long) {
            (true, true) => {
                context.signal_op(slot()?.slot(rank)?, signal::<u64>(update, value)?, rank)
            }
            (true, false) => {
                context.signal_op(slot()?.slot(rank)?, signal::<u32>(update, value)?, rank)
            }
            (false, true) => peer.update(dest.cast_mut(), DType::U64, update, [value, cond], fetch),
            (false, false) => {
                peer.update(dest.cast_mut(), DType::U32, update, [value, cond], fetch)
            }
        };
        outcome.or_else(|error| {
            value
                .is_null()
                .then(|| own.globals.read_constant(fetch, dest, size))
                .flatten()
                .ok_or(error)
        })
    })
}

#[inline(always)]
unsafe fn signal<T: Copy>(update: symcoll_update_t, value: *const c_void) -> Result<Signal<T>> {
    // SAFETY: the caller vouches for the value.
    enums::signal(update, unsafe { read("value", value) }?)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_signal_wait_until(
    sig_addr: *mut u64,
    cmp: c_int,
    cmp_value: u64,
) -> u64 {
    // SAFETY: the caller vouches for the signal.
    run(c"shmem_signal_wait_until", |_| unsafe {
        wait_until(sig_addr, enums::cmp(cmp)?, cmp_value)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_signal_fetch(sig_addr: *const u64) -> u64 {
    run(c"shmem_signal_fetch", |pe| {
        // SAFETY: the caller vouches for the signal.
        let (window, index) = unsafe { Place::of("signal", sig_addr.cast(), size_of::<u64>()) }?
            .element(pe.world.team.rank())?;
        window.fetch(index)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_wait_until(
    ivar: *const c_void,
    dtype: symcoll_type_t,
    cmp: symcoll_cmp_t,
    value: *const c_void,
    routine: symcoll_routine,
) {
    // SAFETY: the caller vouches for the pointers.
    run(routine, |_| unsafe {
        with_type!(enums::dtype(dtype)?, T in signals => wait_until(ivar.cast::<T>(), enums::cmp(cmp)?, read("value", value)?).map(drop), Err(Error::Invalid("a wait needs a 32- or 64-bit integer".into())))
    })
}

/// Returns the first word of the query's result. The rest go to `indices`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_search(
    query: &symcoll_query,
    status: *const c_int,
    waits: c_int,
    indices: *mut usize,
    routine: symcoll_routine,
) -> usize {
    // SAFETY: the caller vouches for the pointers.
    run(routine, |_| unsafe { query.search(status, waits != 0, indices.cast()) })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_fence() {
    run(c"shmem_fence", |pe| pe.world.team.fence())
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_quiet() {
    tidy(c"shmem_quiet", |pe| pe.world.team.quiet())
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_ctx_fence(ctx: shmem_ctx_t) {
    if !ctx.is_null() {
        shmem_fence();
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_ctx_quiet(ctx: shmem_ctx_t) {
    if !ctx.is_null() {
        shmem_quiet();
    }
}
