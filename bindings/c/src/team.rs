//! Start-up, and teams.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use symcoll::{Error, ExclusiveCall, Identity, JobId, Result, Settings, Team};

use crate::device::Devices;
use crate::status::{guard, guard_into, required, symcoll_status};
use crate::{enums, registry};

/// One rank's handle on a set of ranks, which work either in host memory or on devices.
///
/// Every member makes the same collective calls in the same order, from one thread at a time: two at
/// once fail the team. Any thread may make the other calls at any time.
pub enum symcoll_team {
    Host(Team),
    Devices(Box<Devices>),
}

/// What the ranks of one job share. It is also their password.
#[repr(C)]
pub struct symcoll_unique_id {
    /// A string.
    pub text: [c_char; 64],
}

/// Where a call's work goes.
pub enum Side<'a> {
    Host(&'a Team),
    Device(&'a symcoll::device::DeviceTeam, symcoll::device::Stream),
}

impl<'a> Side<'a> {
    /// # Safety
    ///
    /// `stream` must be null, or a stream of the team's device.
    #[inline(always)]
    pub unsafe fn of(team: Option<&'a symcoll_team>, stream: *mut c_void) -> Result<Self> {
        match required("team", team)? {
            symcoll_team::Host(team) if stream.is_null() => Ok(Self::Host(team)),
            symcoll_team::Host(_) => Err(Error::invalid(format_args!(
                "a stream needs a team of devices, from symcoll_with_devices"
            ))),
            // SAFETY: the caller vouches for the stream.
            symcoll_team::Devices(devices) => Ok(Self::Device(&devices.team, unsafe {
                devices.team.borrow_stream(stream.addr())
            })),
        }
    }
}

/// Claims a host team for one collective call. A team of devices checks that itself.
#[inline(always)]
pub fn begin_call(team: Option<&symcoll_team>) -> Result<Option<ExclusiveCall<'_>>> {
    match team {
        Some(symcoll_team::Host(team)) => team.begin_exclusive_call().map(Some),
        _ => Ok(None),
    }
}

/// Gives a collective that is turned down its place in the order, as [`Team::refuse`] does.
#[cold]
pub fn refuse(team: Option<&symcoll_team>, error: Error) -> Error {
    match team {
        Some(symcoll_team::Host(team)) => team.refuse(error),
        Some(symcoll_team::Devices(devices)) => devices.team.refuse(error),
        None => error,
    }
}

/// [`guard_into`] for a collective call.
pub fn collective_into<T>(
    team: Option<&symcoll_team>,
    result: Option<&mut MaybeUninit<T>>,
    call: impl FnOnce() -> Result<T>,
) -> symcoll_status {
    guard(|| {
        let _call = begin_call(team)?;
        required("pointer for the result", result)
            .map_err(|error| refuse(team, error))?
            .write(call()?);
        Ok(())
    })
}

/// [`host`] in a collective call.
pub fn host_or_refuse(team: Option<&symcoll_team>) -> Result<&Team> {
    host(team).map_err(|error| refuse(team, error))
}

pub fn host(team: Option<&symcoll_team>) -> Result<&Team> {
    match required("team", team)? {
        symcoll_team::Host(team) => Ok(team),
        symcoll_team::Devices(_) => {
            Err(Error::Invalid("this call needs a host team, not one of devices".into()))
        }
    }
}

/// # Safety
///
/// `text` must be null or a string.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

fn handle(team: Team) -> Box<symcoll_team> {
    Box::new(symcoll_team::Host(team))
}

/// Meets the ranks that `symcoll run`, torchrun, mpirun or srun started. With no launcher, the world
/// has one rank.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_init(
    world: Option<&mut MaybeUninit<Box<symcoll_team>>>,
) -> symcoll_status {
    guard_into(world, || symcoll::init().map(handle))
}

/// Makes an id, for one process to send to the others.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_make_unique_id(
    id: Option<&mut MaybeUninit<symcoll_unique_id>>,
) -> symcoll_status {
    guard_into(id, || {
        let mut text = [0; 64];
        text.iter_mut()
            .zip(JobId::random()?.as_str().bytes())
            .for_each(|(cell, byte)| *cell = byte as c_char);
        Ok(symcoll_unique_id { text })
    })
}

/// Meets the `size` ranks that share `id`. `rendezvous` is NULL on one host, and otherwise the
/// "HOST:PORT" at which rank 0 is to listen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_init_with(
    id: Option<&symcoll_unique_id>,
    rank: c_int,
    size: c_int,
    rendezvous: *const c_char,
    world: Option<&mut MaybeUninit<Box<symcoll_team>>>,
) -> symcoll_status {
    guard_into(world, || {
        let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(&required("id", id)?.text)).ok();
        let text = text
            .filter(|text| !text.is_empty())
            .ok_or_else(|| Error::Invalid("the id is empty, or is no string".into()))?;
        let identity = Identity::new(
            text.to_string_lossy().into_owned().into(),
            enums::rank(rank)?,
            enums::choose("job of size", size, Some)?,
        )?;
        // SAFETY: the caller vouches for the string.
        let venue = unsafe { string(rendezvous) }.map(|text| text.parse()).transpose()?;
        symcoll::init_with(
            &venue.into_iter().fold(identity, Identity::across_hosts),
            Settings::from_env()?,
        )
        .map(handle)
    })
}

/// This rank's number, from 0. It is -1 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_rank(team: Option<&symcoll_team>) -> c_int {
    team.map_or(-1, |team| match team {
        symcoll_team::Host(team) => team.rank() as c_int,
        symcoll_team::Devices(devices) => devices.team.rank() as c_int,
    })
}

/// The number of ranks. It is -1 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_size(team: Option<&symcoll_team>) -> c_int {
    team.map_or(-1, |team| match team {
        symcoll_team::Host(team) => team.size() as c_int,
        symcoll_team::Devices(devices) => devices.team.size() as c_int,
    })
}

/// Splits a host team into one for each `colour`, ordered by `key` and then by rank. Collective.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_split(
    team: Option<&symcoll_team>,
    colour: c_int,
    key: c_int,
    part: Option<&mut MaybeUninit<Box<symcoll_team>>>,
) -> symcoll_status {
    collective_into(team, part, || {
        host_or_refuse(team)?.split(colour as usize, key.into()).map(handle)
    })
}

/// After a failure, forms a working team of the members of a host team that call this.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_shrink(
    team: Option<&symcoll_team>,
    survivors: Option<&mut MaybeUninit<Box<symcoll_team>>>,
) -> symcoll_status {
    guard_into(survivors, || host(team)?.shrink().map(handle))
}

/// Fails the team on every member. Calls that are waiting end at once, with `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_abort(
    team: Option<&symcoll_team>,
    reason: *const c_char,
) -> symcoll_status {
    guard(|| {
        // SAFETY: the caller vouches for the string.
        let reason = unsafe { string(reason) }.unwrap_or_default();
        match required("team", team)? {
            symcoll_team::Host(team) => team.abort(&reason),
            symcoll_team::Devices(devices) => devices.team.abort(&reason),
        }
        Ok(())
    })
}

/// Waits until every member has made this rank's calls too, and frees the team and its allocations,
/// whatever the status. A rank that exits with its world open counts as dead. NULL does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_close(team: Option<Box<symcoll_team>>) -> symcoll_status {
    guard(|| {
        let Some(team) = team else { return Ok(()) };
        registry::free((&raw const *team).addr(), None)?;
        match *team {
            symcoll_team::Host(team) => team.close(),
            symcoll_team::Devices(devices) => devices.close(),
        }
    })
}
