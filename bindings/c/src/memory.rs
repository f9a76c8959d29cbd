//! Symmetric allocation.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use symcoll::DType;

use crate::enums;
use crate::status::{guard, guard_into, required, symcoll_status};
use crate::team::{collective_into, symcoll_team};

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
    collective_into(team, memory, |team| {
        Ok(team.allocations.insert(team.target().allocate(DType::U8.into(), bytes.max(1))?))
    })
}

/// Frees an allocation, without waiting. Peers can still reach it until they have freed theirs.
/// NULL does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_free(team: Option<&symcoll_team>, memory: *mut c_void) -> symcoll_status {
    guard(|| match required("team", team)? {
        _ if memory.is_null() => Ok(()),
        team => team.allocations.remove(memory).map(drop),
    })
}

/// Finds where this process can load and store `rank`'s copy of `own`. It fails for a rank on another host.
#[unsafe(no_mangle)]
pub extern "C" fn symcoll_peer_address(
    team: Option<&symcoll_team>,
    own: *const c_void,
    rank: c_int,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> symcoll_status {
    guard_into(address, || {
        required("team", team)?.allocations.peer_address(own, enums::rank(rank)?)
    })
}
