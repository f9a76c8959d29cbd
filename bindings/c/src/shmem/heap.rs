//! The symmetric heap, and pointers into it.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::null_mut;

use symcoll::{Error, Result};

use super::ending::tidy;
use super::teams::{WORLD, shmem_team_t};
use super::{OWNER, Pe, run};
use crate::enums;
use crate::registry::{self, Allocation, Place};

impl Pe {
    /// Null if there is no room. The caller ends with a barrier.
    fn allocate(&self, bytes: usize, alignment: usize) -> Result<*mut c_void> {
        let _call = self.world.team.begin_exclusive_call()?;
        match Allocation::new(&self.world.team, OWNER, bytes, alignment) {
            Err(Error::Exhausted(_)) => Ok(null_mut()),
            outcome => outcome.map(Allocation::register),
        }
    }
}

fn allocate(routine: &'static CStr, bytes: usize, alignment: usize) -> *mut c_void {
    run(routine, |pe| match (bytes, alignment.is_power_of_two()) {
        (0, _) => Ok(null_mut()),
        (_, false) => {
            let _call = pe.world.team.begin_exclusive_call()?;
            pe.world.team.refuse(Error::Invalid(String::new()));
            pe.world.team.check().map(|()| null_mut())
        }
        _ => pe.allocate(bytes, alignment).and_then(|block| pe.barrier().map(|()| block)),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_malloc(size: usize) -> *mut c_void {
    allocate(c"shmem_malloc", size, 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_malloc_with_hints(size: usize, _hints: c_long) -> *mut c_void {
    allocate(c"shmem_malloc_with_hints", size, 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_calloc(count: usize, size: usize) -> *mut c_void {
    allocate(c"shmem_calloc", count.saturating_mul(size), 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_align(alignment: usize, size: usize) -> *mut c_void {
    allocate(c"shmem_align", size, alignment)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_free(ptr: *mut c_void) {
    if !ptr.is_null() {
        tidy(c"shmem_free", |pe| {
            pe.barrier().and_then(|()| registry::free(OWNER, Some(ptr.addr())))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_realloc(ptr: *mut c_void, size: usize) -> *mut c_void {
    if ptr.is_null() || size == 0 {
        shmem_free(ptr);
        return shmem_malloc(size);
    }
    run(c"shmem_realloc", |pe| {
        pe.barrier()?;
        // SAFETY: the old block is freed only after it has been copied, and the new one is apart from it.
        unsafe {
            let Allocation { start, bytes, .. } = *Place::of("block", ptr, 0)?.allocation;
            let block = pe.allocate(size, 1)?;
            if !block.is_null() {
                block.copy_from_nonoverlapping(ptr.with_addr(start), bytes.min(size));
                registry::free(OWNER, Some(ptr.addr()))?;
            }
            pe.barrier().map(|()| block)
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_ptr(
    team: shmem_team_t,
    dest: *const c_void,
    pe: c_int,
) -> *mut c_void {
    run(c"shmem_team_ptr", |own| {
        // SAFETY: the caller vouches for the team and the allocation.
        let found = || unsafe {
            let rank = own.crew(team)?.world_rank(enums::rank(pe)?)?;
            match Place::of("address", dest, 1) {
                Ok(place) if rank != own.world.team.rank() => place.address_on(rank),
                Err(error) if !own.globals.is_constant(dest, 1) => Err(error),
                _ => Ok(dest.cast_mut()),
            }
        };
        Ok(found().unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_ptr(dest: *const c_void, pe: c_int) -> *mut c_void {
    // SAFETY: the caller vouches for the allocation.
    unsafe { shmem_team_ptr(std::ptr::without_provenance_mut(WORLD), dest, pe) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_addr_accessible(addr: *const c_void, pe: c_int) -> c_int {
    // SAFETY: as above.
    let is_symmetric = !unsafe { shmem_ptr(addr, super::setup::shmem_my_pe()) }.is_null();
    c_int::from(is_symmetric) & super::setup::shmem_pe_accessible(pe)
}
