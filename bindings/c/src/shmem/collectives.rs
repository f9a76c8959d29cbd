//! Collectives.

use std::ffi::{c_int, c_void};

use symcoll::{Collective, DType, ElementType, Result, Team};
use symcoll_core::{copied, zeroed};

use super::teams::shmem_team_t;
use super::{Pe, block, ending, run, symcoll_routine};
use crate::collectives::Arguments;
use crate::enums::{self, symcoll_op_t};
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
        let outcome = unsafe { pe.crew(team) }.and_then(|crew| {
            let _call = crew.team.begin_exclusive_call()?;
            call(&crew.team)
        });
        Ok(outcome.inspect_err(|error| ending::report(routine, error)).is_err().into())
    })
}

/// What the header knows of a C type.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct symcoll_shmem_type {
    pub size: usize,
    /// Its `symcoll_type`, or that of its parts plus `SYMCOLL_IS_COMPLEX`, or `SYMCOLL_IS_LONG_DOUBLE`.
    pub code: c_int,
}

/// These are as `shmem_types.h` has them.
const COMPLEX: c_int = 0x100;
const LONG_DOUBLE: c_int = 0x200;

impl symcoll_shmem_type {
    /// The arguments for `count` elements of this type.
    #[inline(always)]
    fn arguments(self, output: *mut c_void, input: *const c_void, count: usize) -> Arguments {
        let element = match self.code {
            LONG_DOUBLE => Ok(ElementType::named(b"long double", DType::U8)),
            code if code & COMPLEX != 0 => enums::dtype(code & !COMPLEX).map(ElementType::complex),
            code => enums::dtype(code).map(Into::into),
        };
        let shift = element.as_ref().map_or(0, |element| element.dtype.size().trailing_zeros());
        Arguments { input, output, count: count.saturating_mul(self.size >> shift), element }
    }

    #[inline(always)]
    unsafe fn run(
        self,
        team: &Team,
        collective: Collective,
        output: *mut c_void,
        input: *const c_void,
        count: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.arguments(output, input, count).run(Side::Host(team), |_| Ok(collective)) }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_barrier_all() {
    ending::tidy(c"shmem_barrier_all", Pe::barrier)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_sync_all() {
    ending::tidy(c"shmem_sync_all", Pe::barrier)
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
    element: symcoll_shmem_type,
    root: c_int,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        attempt(routine, team, |team| {
            element.run(
                team,
                Collective::Broadcast { root: enums::rank(root)? },
                dest,
                source,
                count,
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
    element: symcoll_shmem_type,
    is_fixed: c_int,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        attempt(routine, team, |team| {
            if is_fixed != 0 {
                return element.run(team, Collective::Allgather, dest, source, count);
            }
            let (own, mut counts) =
                (element.arguments(dest, source, count).count, vec![0usize; team.size()]);
            team.allgather::<u64>(&[own as u64], bytemuck::cast_slice_mut(&mut counts))?;
            element.run(team, Collective::Allgatherv(&counts), dest, source, 0)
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
    element: symcoll_shmem_type,
    routine: symcoll_routine,
) -> c_int {
    // SAFETY: the caller vouches for every element.
    unsafe {
        attempt(routine, team, |team| {
            if (dst, sst) == (1, 1) {
                return element.run(team, Collective::Alltoall, dest, source, count);
            }
            let size = element.size;
            let [dst, sst] = [dst, sst].map(|stride| stride.wrapping_mul(size as isize));
            let mut packed = zeroed::<u8>(count.saturating_mul(team.size() * size))?;
            for (index, place) in packed.chunks_mut(size).enumerate() {
                place.copy_from_slice(slice("source", block(source, sst, index).cast(), size)?);
            }
            let both = packed.as_mut_ptr().cast();
            element.run(team, Collective::Alltoall, both, both, count)?;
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
    element: symcoll_shmem_type,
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
            element
                .arguments(dest, source, count)
                .run(Side::Host(team), |_| enums::op(op).map(collective))?;
            match extent {
                SYMCOLL_SHMEM_EXCLUSIVE => {
                    shift_up(team, slice_mut("dest", dest.cast(), count * element.size)?)
                }
                _ => Ok(()),
            }
        })
    }
}

/// Gives each rank the bytes of the one before it, and the first zeros.
fn shift_up(team: &Team, bytes: &mut [u8]) -> Result<()> {
    let (rank, size, length) = (team.rank(), team.size(), bytes.len());
    let only = |peer| Vec::from_iter((0..size).map(|other| if other == peer { length } else { 0 }));
    let own = copied(bytes)?;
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
    element: symcoll_shmem_type,
    op: symcoll_op_t,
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
            let size = element.size;
            let step = TILE / team.size() / size;
            // Only the name of the type that is gathered shows the peers which reduction this is.
            let name = [element.code.into(), op, extent as i64];
            let reduction = ElementType::named(bytemuck::cast_slice(&name), DType::U8);
            let mut gathered =
                vec![0u128; (count.min(step) * size * team.size()).div_ceil(size_of::<u128>())];
            // The last tile is short or empty, so PEs with different counts disagree in it.
            for start in (0..=count).step_by(step) {
                let (all, length) = (gathered.as_mut_ptr().cast(), step.min(count - start));
                let bytes = length * size;
                let tile = Arguments {
                    input: block(source, size as isize, start),
                    output: all,
                    count: bytes,
                    element: Ok(reduction),
                };
                tile.run(Side::Host(team), |_| Ok(Collective::Allgather))?;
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
