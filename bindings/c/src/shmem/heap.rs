//! The symmetric heap, and pointers into it.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::null_mut;

use symcoll::raw::{HostWindow, Span, WindowOffset};
use symcoll::{DType, Error, Result};

use super::errors::{run, run_cleanup};
use super::pe::{Pe, WORLD, shmem_team_t};

impl Pe {
    /// Returns null if memory is short. The standard also requires a barrier, which the caller makes.
    fn allocate(&self, bytes: usize, alignment: usize) -> Result<*mut c_void> {
        let _call = self.world.team.begin_exclusive_call()?;
        match HostWindow::new(&self.world.team, DType::U8.into(), bytes, alignment) {
            Err(Error::Exhausted(_)) => Ok(null_mut()),
            region => Ok(self.heap.insert(region?.register())),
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
        run_cleanup(c"shmem_free", |pe| pe.barrier().and_then(|()| pe.heap.remove(ptr)).map(drop))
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
        let (old, block) = (pe.heap.remove(ptr)?, pe.allocate(size, 1)?);
        if block.is_null() {
            pe.heap.insert(old);
        } else {
            // SAFETY: both blocks are live, and they are different allocations.
            unsafe { block.copy_from_nonoverlapping(ptr, old.extent().1.min(size)) };
        }
        pe.barrier().map(|()| block)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_ptr(
    team: shmem_team_t,
    dest: *const c_void,
    pe: c_int,
) -> *mut c_void {
    run(c"shmem_team_ptr", |own| {
        // SAFETY: the C contract.
        let found = || unsafe {
            let rank = own.world_rank(team.cast(), pe)?;
            match WindowOffset::of("address", Span::new("address", dest, 1, DType::U8)?) {
                Ok(place) if rank != own.world.team.rank() => {
                    place.peer_address(rank).map(std::ptr::with_exposed_provenance_mut)
                }
                Err(error) if !own.globals.is_constant(dest, 1) => Err(error),
                _ => Ok(dest.cast_mut()),
            }
        };
        Ok(found().unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_ptr(dest: *const c_void, pe: c_int) -> *mut c_void {
    // SAFETY: the C contract.
    unsafe { shmem_team_ptr(std::ptr::without_provenance_mut(WORLD), dest, pe) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_addr_accessible(addr: *const c_void, pe: c_int) -> c_int {
    // SAFETY: the C contract.
    let is_symmetric = !unsafe { shmem_ptr(addr, super::setup::shmem_my_pe()) }.is_null();
    c_int::from(is_symmetric) & super::setup::shmem_pe_accessible(pe)
}
