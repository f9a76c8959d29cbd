//! Tagged send and receive.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use symcoll::raw::Span;
use symcoll_core::with_type;

use crate::enums::{self, symcoll_type_t};
use crate::status::{guard, required, symcoll_status};
use crate::team::symcoll_team;

/// Describes a received message, like `MPI_Status`.
#[repr(C)]
pub struct symcoll_receipt {
    /// The sender.
    pub rank: c_int,
    /// The number of elements.
    pub count: usize,
}

/// Sends `message` to `rank` of a host team, and returns once it may be reused. Messages with one
/// tag arrive in order. Two ranks may both send first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_send(
    team: Option<&symcoll_team>,
    message: *const c_void,
    count: usize,
    dtype: symcoll_type_t,
    rank: c_int,
    tag: u64,
) -> symcoll_status {
    guard(|| {
        let (team, rank) = (required("team", team)?.host()?, enums::rank(rank)?);
        // SAFETY: the C contract.
        unsafe {
            let message = Span::new("message", message, count, enums::dtype(dtype)?)?;
            with_type!(message.dtype(), T => team.send(message.as_slice::<T>()?, rank, tag))
        }
    })
}

/// Receives the next message with `tag` from `rank`, or from any rank for -1. It may be shorter than
/// `count`. A longer one, or another type, fails the team. `receipt` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_recv(
    team: Option<&symcoll_team>,
    buffer: *mut c_void,
    count: usize,
    dtype: symcoll_type_t,
    rank: c_int,
    tag: u64,
    receipt: Option<&mut MaybeUninit<symcoll_receipt>>,
) -> symcoll_status {
    guard(|| {
        let team = required("team", team)?.host()?;
        let rank = (rank != -1).then(|| enums::rank(rank)).transpose()?;
        // SAFETY: the C contract.
        let taken = unsafe {
            let buffer = Span::new("buffer", buffer, count, enums::dtype(dtype)?)?;
            with_type!(buffer.dtype(), T => team.recv(buffer.as_mut_slice::<T>()?, rank, tag))
        }?;
        if let Some(receipt) = receipt {
            receipt.write(symcoll_receipt { rank: taken.peer as c_int, count: taken.count });
        }
        Ok(())
    })
}
