//! Symmetric allocation, and the caller's memory as slices.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use symcoll::{DType, Error, Result};
use symcoll_core::lock;

use crate::device::on_device;
use crate::enums;
use crate::registry::{self, Allocation, Place};
use crate::status::{guard, guard_into, required, symcoll_status};
use crate::team::{collective_into, symcoll_team};

/// The size of an array, if there can be one at `address`.
#[inline(always)]
pub fn bytes_in(name: &str, address: *const c_void, count: usize, size: usize) -> Result<usize> {
    match count.checked_mul(size).filter(|&bytes| bytes <= symcoll::limits::MAX_ALLOCATION << 8) {
        Some(1..) if address.is_null() => required(name, None),
        Some(bytes) => Ok(bytes),
        None => Err(Error::invalid(format_args!("the {name} cannot hold {count} elements"))),
    }
}

/// # Safety
///
/// `start` must be null, or valid for `count` elements during `'a`.
#[inline(always)]
pub unsafe fn slice<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T]> {
    if is_empty(name, start, count)? {
        return Ok(&[]);
    }
    // SAFETY: the caller vouches for the elements.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// # Safety
///
/// As for [`slice`].
#[inline(always)]
pub unsafe fn slice_mut<'a, T>(name: &str, start: *mut T, count: usize) -> Result<&'a mut [T]> {
    if is_empty(name, start, count)? {
        return Ok(&mut []);
    }
    // SAFETY: the caller vouches for the elements.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, count) })
}

/// # Safety
///
/// As for [`slice`].
#[inline(always)]
pub unsafe fn read<T: Copy>(name: &str, value: *const c_void) -> Result<T> {
    // SAFETY: the caller vouches for the element.
    unsafe { slice(name, value.cast(), 1) }.map(|value| value[0])
}

#[inline(always)]
fn is_empty<T>(name: &str, start: *const T, count: usize) -> Result<bool> {
    if count > 0 && !start.is_aligned() {
        return Err(Error::invalid(format_args!("the {name} is not aligned")));
    }
    bytes_in(name, start.cast(), count, size_of::<T>()).map(|bytes| bytes == 0)
}

/// Allocates `bytes` of zeroed symmetric memory on every member, on its device if it has one. Collective.
///
/// One-sided calls name a peer's copy by this rank's own address. Collectives take any memory, and
/// are fastest on this.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_malloc(
    team: Option<&symcoll_team>,
    bytes: usize,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
) -> symcoll_status {
    collective_into(team, memory, || match required("team", team)? {
        handle @ symcoll_team::Host(team) => {
            Allocation::new(team, std::ptr::from_ref(handle).addr(), bytes, 1)
                .map(Allocation::register)
        }
        symcoll_team::Devices(devices) => {
            let array = devices.team.symmetric(DType::U8, bytes.max(1))?;
            let address = array.all().address();
            lock(&devices.arrays).insert(address, array);
            Ok(std::ptr::without_provenance_mut(address as usize))
        }
    })
}

/// Gives up an allocation, without waiting. Peers reach it until they have too. NULL does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_free(team: Option<&symcoll_team>, memory: *mut c_void) -> symcoll_status {
    guard(|| match required("team", team)? {
        _ if memory.is_null() => Ok(()),
        handle @ symcoll_team::Host(_) => {
            registry::free(std::ptr::from_ref(handle).addr(), Some(memory.addr()))
        }
        symcoll_team::Devices(devices) => lock(&devices.arrays)
            .remove(&(memory.addr() as u64))
            .map(drop)
            .ok_or_else(|| registry::not_allocated(memory.addr())),
    })
}

/// Finds where this process can load and store `rank`'s copy of `own`. Another host's has no such place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_peer_address(
    team: Option<&symcoll_team>,
    own: *const c_void,
    rank: c_int,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> symcoll_status {
    // SAFETY: the caller vouches for the allocation.
    guard_into(address, || unsafe {
        match required("team", team)? {
            handle @ symcoll_team::Host(_) => {
                Place::of("address", own, 0)?.owned_by(handle)?.address_on(enums::rank(rank)?)
            }
            symcoll_team::Devices(devices) => {
                let address = devices
                    .team
                    .peer_address(on_device("address", own, DType::U8, 1)?, enums::rank(rank)?)?;
                Ok(std::ptr::without_provenance_mut(address as usize))
            }
        }
    })
}

impl Place<'_> {
    /// Another team would number the ranks otherwise.
    pub fn owned_by(self, team: &symcoll_team) -> Result<Self> {
        let is_own = self.allocation.owner == std::ptr::from_ref(team).addr();
        is_own
            .then_some(self)
            .ok_or_else(|| Error::Invalid("the memory was allocated by another team".into()))
    }
}
