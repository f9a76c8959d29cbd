//! The symmetric allocations that a team owns until C frees them.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use symcoll::raw::Allocation;
use symcoll::{Error, Result};
use symcoll_core::lock;

/// By address.
#[derive(Default)]
pub struct Allocations(Mutex<BTreeMap<usize, Allocation>>);

impl Allocations {
    /// Keeps `allocation`, and returns its address.
    pub fn insert(&self, allocation: Allocation) -> *mut c_void {
        let (start, _) = allocation.extent();
        lock(&self.0).insert(start, allocation);
        std::ptr::with_exposed_provenance_mut(start)
    }

    pub fn remove(&self, start: *mut c_void) -> Result<Allocation> {
        lock(&self.0).remove(&start.addr()).ok_or_else(|| {
            Error::Invalid(format!("{start:p} is not the start of one of this team's allocations"))
        })
    }

    /// Where `rank`'s copy of `own` is mapped in this process.
    pub fn peer_address(&self, own: *const c_void, rank: usize) -> Result<*mut c_void> {
        match lock(&self.0).range(..=own.addr()).next_back() {
            Some((start, allocation)) if own.addr() - start <= allocation.extent().1 => {
                let address = allocation.peer_address(rank)? + (own.addr() - start);
                Ok(std::ptr::with_exposed_provenance_mut(address))
            }
            _ => Err(Error::Invalid(format!("{own:p} is not symmetric memory of this team"))),
        }
    }
}
