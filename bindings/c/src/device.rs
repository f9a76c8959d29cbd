//! Teams of devices.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Mutex;

use bytemuck::bytes_of;
use symcoll::device::{DeviceArray, DeviceSlice, DeviceTeam};
use symcoll::{DType, Error, Result};

use crate::enums;
use crate::memory::{bytes_in, slice_mut};
use crate::status::{guard, required, symcoll_status};
use crate::team::{Side, collective_into, host_or_refuse, string, symcoll_team};

pub struct Devices {
    pub team: DeviceTeam,
    /// By address.
    pub arrays: Mutex<BTreeMap<u64, DeviceArray>>,
}

impl Devices {
    pub fn close(self) -> Result<()> {
        let stream = self.team.stream()?;
        self.team.close(&stream)
    }
}

/// # Safety
///
/// The elements must be the device's memory until the work on them is done.
pub unsafe fn on_device<'a>(
    name: &str,
    address: *const c_void,
    dtype: DType,
    count: usize,
) -> Result<DeviceSlice<'a>> {
    let bytes = bytes_in(name, address, count, dtype.size())?;
    // SAFETY: the caller vouches for the bytes, and the cast checks their alignment.
    unsafe { DeviceSlice::from_raw(address.addr() as u64, DType::U8, bytes) }.cast(dtype)
}

/// Gives each member of a host team the device with its `ordinal`. `backend` is "hip", "cuda" or
/// "acl". Collective.
///
/// The new team's calls take device memory, put their work on `stream`, and do not wait for it. A
/// stream must live until the team has made a collective call on another, or is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_with_devices(
    team: Option<&symcoll_team>,
    backend: *const c_char,
    ordinal: c_int,
    devices: Option<&mut MaybeUninit<Box<symcoll_team>>>,
) -> symcoll_status {
    collective_into(team, devices, || {
        // SAFETY: the caller vouches for the string.
        let (team, name) = (host_or_refuse(team)?, unsafe { string(backend) });
        let choice = required("backend", name)
            .and_then(|name| Ok((name.parse()?, enums::choose("device", ordinal, Some)?)));
        let (backend, ordinal) = choice.map_err(|error| team.refuse(error))?;
        let team = DeviceTeam::new(team, backend, ordinal)?;
        Ok(Box::new(symcoll_team::Devices(Box::new(Devices { team, arrays: Mutex::default() }))))
    })
}

/// Waits for `stream`, and reports whether the team has failed. Trust a device's results only after
/// this succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_synchronize(
    team: Option<&symcoll_team>,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the caller vouches for the stream.
    guard(|| match unsafe { Side::of(team, stream) }? {
        Side::Host(team) => team.check(),
        Side::Device(team, stream) => team.synchronize(&stream),
    })
}

/// Fills the `symcoll::Context` that a GPU kernel takes: see symcoll.hpp. `bytes` is its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_kernel_context(
    team: Option<&symcoll_team>,
    context: *mut c_void,
    bytes: usize,
) -> symcoll_status {
    guard(|| {
        let own = match required("team", team)? {
            symcoll_team::Devices(devices) => {
                // SAFETY: zero is the default stream. It stands for whichever the program launches on.
                Some(devices.team.context_on(&unsafe { devices.team.borrow_stream(0) }))
                    .filter(|context| context.size > 0)
            }
            symcoll_team::Host(_) => None,
        };
        let own = own.ok_or_else(|| {
            Error::Invalid("only a team of GPUs on one host has a kernel context".into())
        })?;
        if bytes != size_of_val(&own) {
            return Err(Error::Invalid(format!(
                "a kernel context has {} bytes, not {bytes}",
                size_of_val(&own)
            )));
        }
        // SAFETY: the caller vouches for the bytes.
        unsafe { slice_mut("context", context.cast(), bytes) }
            .map(|context| context.copy_from_slice(bytes_of(&own)))
    })
}
