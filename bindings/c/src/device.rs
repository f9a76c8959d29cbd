//! Teams of devices.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use symcoll::raw::{Devices, Span, Target};
use symcoll::{DType, Error};

use crate::enums;
use crate::status::{guard, required, symcoll_status};
use crate::team::{Members, collective_into, one_sided, string, symcoll_team};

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
    collective_into(team, devices, |team| {
        // SAFETY: the C contract.
        let (team, name) = (team.host_or_refuse()?, unsafe { string(backend) });
        let choice = required("backend", name)
            .and_then(|name| Ok((name.parse()?, enums::choose("device", ordinal, Some)?)));
        let (backend, ordinal) = choice.map_err(|error| team.refuse(error))?;
        Devices::new(team, backend, ordinal).map(Members::Devices).map(symcoll_team::new)
    })
}

/// Waits for `stream`, and reports whether the team has failed. Trust a device's results only after
/// this succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_synchronize(
    team: Option<&symcoll_team>,
    stream: *mut c_void,
) -> symcoll_status {
    // SAFETY: the C contract.
    guard(|| unsafe { one_sided(team, stream) }?.synchronize())
}

/// Fills the `symcoll::Context` that a GPU kernel takes: see symcoll.hpp. `bytes` is its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_kernel_context(
    team: Option<&symcoll_team>,
    context: *mut c_void,
    bytes: usize,
) -> symcoll_status {
    guard(|| {
        // The context is made for the default stream, and also works on any other.
        let own = match required("team", team)?.target() {
            Target::Device(team, stream) => Some(team.context_on(&team.borrow(stream))),
            Target::Host(_) => None,
        };
        let own = own.filter(|context| context.size > 0).ok_or_else(|| {
            Error::Invalid("only a team of GPUs on one host has a kernel context".into())
        })?;
        let (own, size) = (bytemuck::bytes_of(&own), size_of_val(&own));
        if bytes != size {
            return Err(Error::Invalid(format!("a kernel context has {size} bytes, not {bytes}")));
        }
        // SAFETY: the C contract.
        let context = unsafe { Span::new("context", context, bytes, DType::U8)?.as_mut_slice() };
        context.map(|context| context.copy_from_slice(own))
    })
}
