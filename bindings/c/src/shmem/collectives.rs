//! Collectives.

use std::ffi::{c_int, c_void};

use symcoll::{Collective, DType, Result, Team};

use super::teams::shmem_team_t;
use super::{block, ending, run, symcoll_routine};
use crate::collectives::Arguments;
use crate::enums::{self, symcoll_op_t, symcoll_type_t};
use crate::memory::{slice, slice_mut};
use crate::team::Side;

/// The most that a fold gathers at a time, in bytes.
const TILE: usize = 1 << 20;

/// Whose inputs a PE's result covers.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
#[expect(dead_code, reason = "only the header names the variants")]
pub enum symcoll_shmem_extent {
    SYMCOLL_SHMEM_EVERY,
    SYMCOLL_SHMEM_INCLUSIVE,
    SYMCOLL_SHMEM_EXCLUSIVE,
}

use symcoll_shmem_extent::*;

/// Runs a collective, and returns 0 if it succeeds. Few programs look, so after one that fails, any
/// later call ends the job.
#[inline(always)]
unsafe fn attempt(
    routine: symcoll_routine,
    team: shmem_team_t,
    call: impl FnOnce(&Team) -> Result<()>,
) -> c_int {
    run(routine, |pe| {
        pe.world.team.check()?;
        // SAFETY: the caller vouches for the team.
        let outcome = unsafe { pe.crew(team) }.and_then(|crew| call(&crew.team));
        Ok(outcome.inspect_err(|error| ending::report(routine, error)).is_err().into())
    })
}

#[inline(always)]
unsafe fn copy(
    team: &Team,
    collective: Collective,
    output: *mut c_void,
    input: *const c_void,
    bytes: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        Arguments { input, output, count: bytes, dtype: DType::U8 as c_int }
            .run(Side::Host(team), |_| Ok(collective))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_barrier_all() {
    ending::tidy(c"shmem_barrier_all", |pe| pe.world.team.barrier())
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_sync_all() {
    ending::tidy(c"shmem_sync_all", |pe| pe.world.team.barrier())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_sync(team: shmem_team_t) -> c_int {
    // SAFETY: the caller vouches for the team.
    unsafe { attempt(c"shmem_team_sync".into(), team, Team::barrier) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_broadcast(
    team: shmem_team_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    size: usize,
    root: c_int,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        attempt(routine, team, |team| {
            copy(
                team,
                Collective::Broadcast { root: enums::rank(root)? },
                dest,
                source,
                count.saturating_mul(size),
            )
        })
    }
}

/// Unless it `is_fixed`, each PE has a count of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_collect(
    team: shmem_team_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    size: usize,
    is_fixed: c_int,
    routine: symcoll_routine,
) -> c_int {
    let bytes = count.saturating_mul(size);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        attempt(routine, team, |team| {
            if is_fixed != 0 {
                return copy(team, Collective::Allgather, dest, source, bytes);
            }
            let mut counts = vec![0usize; team.size()];
            team.allgather::<u64>(&[bytes as u64], bytemuck::cast_slice_mut(&mut counts))?;
            copy(team, Collective::Allgatherv(&counts), dest, source, 0)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_alltoall(
    team: shmem_team_t,
    dest: *mut c_void,
    source: *const c_void,
    dst: isize,
    sst: isize,
    count: usize,
    size: usize,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for every element.
    unsafe {
        attempt(routine, team, |team| {
            if (dst, sst) == (1, 1) {
                return copy(team, Collective::Alltoall, dest, source, count.saturating_mul(size));
            }
            let [dst, sst] = [dst, sst].map(|stride| stride.wrapping_mul(size as isize));
            let mut packed = Vec::<u8>::new();
            for index in 0..count.saturating_mul(team.size()) {
                packed.extend(slice::<u8>("source", block(source, sst, index).cast(), size)?);
            }
            team.alltoall_in_place(&mut packed)?;
            packed.chunks(size).enumerate().try_for_each(|(index, element)| {
                slice_mut("dest", block(dest, dst, index).cast(), size)
                    .map(|place| place.copy_from_slice(element))
            })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_reduce(
    team: shmem_team_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    dtype: symcoll_type_t,
    op: symcoll_op_t,
    extent: symcoll_shmem_extent,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        attempt(routine, team, |team| {
            let collective = if extent == SYMCOLL_SHMEM_EVERY {
                Collective::Allreduce
            } else {
                Collective::Scan
            };
            Arguments { input: source, output: dest, count, dtype }
                .run(Side::Host(team), |_| enums::op(op).map(collective))?;
            match extent {
                SYMCOLL_SHMEM_EXCLUSIVE => shift_up(
                    team,
                    slice_mut("dest", dest.cast(), count * enums::dtype(dtype)?.size())?,
                ),
                _ => Ok(()),
            }
        })
    }
}

/// Gives each rank the bytes of the one before it, and the first zeros.
fn shift_up(team: &Team, bytes: &mut [u8]) -> Result<()> {
    let (rank, size, length) = (team.rank(), team.size(), bytes.len());
    let only = |peer| Vec::from_iter((0..size).map(|other| if other == peer { length } else { 0 }));
    let own = bytes.to_vec();
    team.alltoallv(&own, bytes, &only((rank + 1) % size), &only((rank + size - 1) % size))?;
    if rank == 0 {
        bytes.fill(0);
    }
    Ok(())
}

/// Combines `count` elements into `totals`.
pub type symcoll_shmem_combine =
    unsafe extern "C" fn(totals: *mut c_void, inputs: *const c_void, count: usize);

/// A reduction, in rank order, with arithmetic that only the C compiler has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symcoll_shmem_fold(
    team: shmem_team_t,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    size: usize,
    combine: symcoll_shmem_combine,
    extent: symcoll_shmem_extent,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for the pointers. Words of 128 bits are aligned for any element.
    unsafe {
        attempt(routine, team, |team| {
            let inputs = match extent {
                SYMCOLL_SHMEM_EVERY => team.size(),
                SYMCOLL_SHMEM_INCLUSIVE => team.rank() + 1,
                SYMCOLL_SHMEM_EXCLUSIVE => team.rank(),
            };
            let step = TILE / team.size() / size;
            let mut gathered =
                vec![0u128; (count.min(step) * size * team.size()).div_ceil(size_of::<u128>())];
            // The last tile is short or empty, so PEs with different counts disagree in it.
            for start in (0..=count).step_by(step) {
                let (all, length) = (gathered.as_mut_ptr().cast(), step.min(count - start));
                let bytes = length * size;
                copy(team, Collective::Allgather, all, block(source, size as isize, start), bytes)?;
                (1..inputs).for_each(|rank| combine(all, block(all, bytes as isize, rank), length));
                let result =
                    slice_mut::<u8>("dest", block(dest, size as isize, start).cast(), bytes)?;
                if inputs == 0 {
                    result.fill(0)
                } else {
                    result.copy_from_slice(slice("totals", all.cast(), bytes)?)
                }
            }
            Ok(())
        })
    }
}
