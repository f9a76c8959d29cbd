//! Plain device memory, and pinned host memory.

use std::ffi::c_int;

use memmap2::MmapMut;

use crate::address_space::{self, Backing};
use crate::allocation::{Allocation, CAPACITY, DIRT, out_of_memory};
use crate::call::{Out, answer, call, call_to_the_end, require};
use crate::device;

/// All that is promised, so addresses have no more.
const ALIGNMENT: usize = 64;
/// Pinned memory is dirtied only this far, to keep large blocks cheap.
const DIRTY_PINNED_BYTES: usize = 4 << 20;

#[unsafe(no_mangle)]
extern "C" fn aclrtMalloc(address: Out<usize>, bytes: usize, _policy: c_int) -> c_int {
    let allocate = || {
        let device = device::current()?;
        require!(bytes != 0, "the size is 0");
        let (allocation, _) = Allocation::new(device, bytes)?;
        let start = address_space::fresh_addresses(bytes + ALIGNMENT) + ALIGNMENT;
        address_space::insert(start, Backing::Allocated(allocation));
        Ok(start)
    };
    call("aclrtMalloc", || answer(address, allocate))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFree(address: usize) -> c_int {
    call_to_the_end("aclrtFree", || {
        device::current()?;
        address_space::remove(address, "aclrtMalloc", |it| matches!(it, Backing::Allocated(_)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMallocHost(address: Out<usize>, bytes: usize) -> c_int {
    let allocate = || {
        device::current()?;
        require!(bytes != 0, "the size is 0");
        if bytes > CAPACITY {
            return Err(out_of_memory(format!("the host cannot pin {bytes} bytes")));
        }
        let mut pages = MmapMut::map_anon(bytes).map_err(out_of_memory)?;
        pages[..bytes.min(DIRTY_PINNED_BYTES)].fill(DIRT);
        let start = pages.as_mut_ptr().expose_provenance();
        address_space::insert(start, Backing::Pinned(pages.into()));
        Ok(start)
    };
    call("aclrtMallocHost", || answer(address, allocate))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFreeHost(address: usize) -> c_int {
    call_to_the_end("aclrtFreeHost", || {
        device::current()?;
        address_space::remove(address, "aclrtMallocHost", |it| matches!(it, Backing::Pinned(_)))
    })
}
