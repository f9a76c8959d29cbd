//! Reserved addresses, and physical memory mapped at them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use crate::address_space::{self, Backing, GRANULE};
use crate::allocation::out_of_memory;
use crate::call::{Out, answer, call, call_always, invalid, require};
use crate::device::{self, Device};
use crate::ledger::LIVE;
use crate::physical::PHYSICAL;
use crate::registry::Handle;

const LARGEST_RESERVATION: usize = 1 << 40;

static RESERVATIONS: Mutex<BTreeMap<usize, Reservation>> = Mutex::new(BTreeMap::new());

struct Reservation {
    end: usize,
    /// The device of the memory last mapped in it, and whether that was imported. All that is
    /// mapped in it at one time must agree.
    source: Option<(Device, bool)>,
}

#[unsafe(no_mangle)]
extern "C" fn aclrtReserveMemAddress(
    address: Out<usize>,
    bytes: usize,
    alignment: usize,
    wanted: usize,
    flags: u64,
) -> c_int {
    let reserve = || {
        device::current()?;
        require!(bytes != 0, "the size is 0");
        require!(alignment == 0 && flags == 0, "the alignment and flags must be 0");
        require!(wanted == 0, "choosing the address is experimental, and fails on some chips");
        if bytes > LARGEST_RESERVATION {
            return Err(out_of_memory(format!("cannot reserve {bytes} bytes")));
        }
        let start = address_space::fresh_addresses(bytes);
        let reservation = Reservation { end: start + bytes, source: None };
        RESERVATIONS.lock().unwrap().insert(start, reservation);
        LIVE.add(1);
        Ok(start)
    };
    call("aclrtReserveMemAddress", || answer(address, reserve))
}

#[unsafe(no_mangle)]
extern "C" fn aclrtReleaseMemAddress(start: usize) -> c_int {
    call_always("aclrtReleaseMemAddress", || {
        device::current()?;
        let mut all = RESERVATIONS.lock().unwrap();
        let end = all.get(&start).ok_or_else(|| invalid!("{start:#x} starts no reservation"))?.end;
        require!(!address_space::any_within(start..end), "memory is still mapped at {start:#x}");
        all.remove(&start);
        LIVE.subtract(1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtMapMem(
    address: usize,
    bytes: usize,
    offset: usize,
    handle: Handle,
    flags: u64,
) -> c_int {
    call("aclrtMapMem", || {
        device::current()?;
        let physical = PHYSICAL.get(handle)?;
        let (imported_to, allocation) = (physical.imported_to(), physical.allocation);
        require!(offset == 0 && flags == 0, "the offset and flags must be 0");
        require!(bytes == allocation.bytes(), "all {} bytes must be mapped", allocation.bytes());
        require!(address.is_multiple_of(GRANULE), "{address:#x} is not at the start of a granule");

        let mut all = RESERVATIONS.lock().unwrap();
        let end = address.saturating_add(bytes);
        let found = all.range_mut(..=address).next_back().filter(|(_, it)| end <= it.end);
        let (&start, reservation) =
            found.ok_or_else(|| invalid!("no reservation holds {bytes} bytes at {address:#x}"))?;
        require!(!address_space::any_within(address..end), "{address:#x} is mapped already");
        let source = Some((allocation.device(), imported_to.is_some()));
        let mixes =
            reservation.source != source && address_space::any_within(start..reservation.end);
        require!(!mixes, "a reservation cannot mix devices, or own memory with imported memory");
        reservation.source = source;
        address_space::insert(address, allocation, Backing::Mapped { imported_to });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtUnmapMem(address: usize) -> c_int {
    call_always("aclrtUnmapMem", || {
        device::current()?;
        address_space::remove(address, true)
    })
}
