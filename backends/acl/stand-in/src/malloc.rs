//! Plain device memory.

use std::ffi::c_int;

use crate::address_space::{self, Backing};
use crate::allocation::Allocation;
use crate::call::{Out, answer, call, call_always, require};
use crate::device;

/// CANN's API reference promises only this alignment, so addresses have no more.
const ALIGNMENT: usize = 64;

#[unsafe(no_mangle)]
extern "C" fn aclrtMalloc(address: Out<usize>, bytes: usize, _policy: c_int) -> c_int {
    let allocate = || {
        let device = device::current()?;
        require!(bytes != 0, "the size is 0");
        let (allocation, _) = Allocation::new(device, bytes)?;
        let start = address_space::fresh_addresses(bytes + ALIGNMENT) + ALIGNMENT;
        address_space::insert(start, allocation.into(), Backing::Allocated);
        Ok(start)
    };
    call("aclrtMalloc", || answer(address, allocate))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtFree(address: usize) -> c_int {
    call_always("aclrtFree", || {
        device::current().and_then(|_| address_space::remove(address, false))
    })
}
