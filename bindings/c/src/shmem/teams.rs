//! Teams, and contexts. A context needs no state, so its handle is its team's with one more bit set.

use std::ffi::{CStr, c_int, c_long};
use std::ptr::{null_mut, without_provenance_mut};

use symcoll::{Error, Result, Team};
use symcoll_core::lock;

use super::ending::tidy;
use super::{Pe, run};
use crate::enums;
use crate::one_sided::Peer;
use crate::status::required;

pub struct symcoll_shmem_team;
pub struct symcoll_shmem_ctx;
pub type shmem_team_t = *mut symcoll_shmem_team;
pub type shmem_ctx_t = *mut symcoll_shmem_ctx;

#[repr(C)]
pub struct shmem_team_config_t {
    pub num_contexts: c_int,
}

/// The predefined handles, as `shmem.h` has them. The default context's is the world's.
pub(super) const WORLD: usize = 1;
const SHARED: usize = 2;
const IS_CONTEXT: usize = 4;
const NUM_CONTEXTS: c_long = 1;

/// A team, with what OpenSHMEM keeps about it.
pub(super) struct Crew {
    pub team: Team,
    world_ranks: Vec<usize>,
    contexts: c_int,
}

impl Crew {
    pub fn new(team: Team, contexts: c_int) -> Self {
        Self { world_ranks: team.world_ranks(), team, contexts }
    }

    #[inline(always)]
    pub fn world_rank(&self, rank: usize) -> Result<usize> {
        let size = self.world_ranks.len();
        self.world_ranks.get(rank).copied().ok_or_else(|| {
            Error::invalid(format_args!("there is no PE {rank} in a team of {size}"))
        })
    }
}

/// The caller vouches for each handle.
impl Pe {
    #[inline(always)]
    pub(super) unsafe fn crew(&self, team: shmem_team_t) -> Result<&Crew> {
        let crew = match team.addr() {
            WORLD => Some(&self.world),
            SHARED => Some(&self.shared),
            // SAFETY: any other handle is null, or the address of an entry in `crews`.
            _ => unsafe { team.cast::<Option<Crew>>().as_ref() }.and_then(Option::as_ref),
        };
        crew.ok_or_else(|| {
            Error::invalid(format_args!("the team or context is invalid, or has been destroyed"))
        })
    }

    /// All symmetric memory is the world's, so this gives a rank of the world.
    #[inline(always)]
    pub(super) unsafe fn peer(&self, ctx: shmem_ctx_t, pe: c_int) -> Result<Peer<'_>> {
        // SAFETY: a context's team lives as long as it does.
        let crew = unsafe { self.crew(team_of(ctx)) }?;
        Ok(Peer(&self.world.team, crew.world_rank(enums::choose("PE", pe, Some)?)?))
    }

    unsafe fn adopt(
        &self,
        team: Team,
        config: *const shmem_team_config_t,
        mask: c_long,
    ) -> shmem_team_t {
        // SAFETY: the configuration is read only if the mask says that it is there.
        let config = if mask & NUM_CONTEXTS != 0 { unsafe { config.as_ref() } } else { None };
        let crew = Box::new(Some(Crew::new(team, config.map_or(0, |config| config.num_contexts))));
        let mut crews = lock(&self.crews);
        std::ptr::from_ref::<Option<Crew>>(crews.entry((&raw const *crew).addr()).or_insert(crew))
            .cast_mut()
            .cast()
    }
}

#[inline(always)]
fn team_of(ctx: shmem_ctx_t) -> shmem_team_t {
    ctx.map_addr(|handle| handle & !IS_CONTEXT).cast()
}

/// Runs a call that may refuse its arguments or lack memory, and returns 0 unless it does.
fn attempt(routine: &'static CStr, call: impl FnOnce(&Pe) -> Result<()>) -> c_int {
    run(routine, |pe| match call(pe) {
        Err(Error::Invalid(_) | Error::Exhausted(_)) => Ok(1),
        outcome => outcome.map(|()| 0),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_my_pe(team: shmem_team_t) -> c_int {
    run(c"shmem_team_my_pe", |pe| {
        // SAFETY: the caller vouches for the team.
        Ok(unsafe { pe.crew(team) }.map_or(-1, |crew| crew.team.rank() as c_int))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_n_pes(team: shmem_team_t) -> c_int {
    run(c"shmem_team_n_pes", |pe| {
        // SAFETY: the caller vouches for the team.
        Ok(unsafe { pe.crew(team) }.map_or(-1, |crew| crew.team.size() as c_int))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_get_config(
    team: shmem_team_t,
    config_mask: c_long,
    config: Option<&mut shmem_team_config_t>,
) -> c_int {
    attempt(c"shmem_team_get_config", |pe| {
        // SAFETY: the caller vouches for the team.
        let crew = unsafe { pe.crew(team) }?;
        config
            .filter(|_| config_mask & NUM_CONTEXTS != 0)
            .into_iter()
            .for_each(|config| config.num_contexts = crew.contexts);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_translate_pe(
    src_team: shmem_team_t,
    src_pe: c_int,
    dest_team: shmem_team_t,
) -> c_int {
    run(c"shmem_team_translate_pe", |pe| {
        // SAFETY: the caller vouches for the teams.
        let found = || unsafe {
            let rank = pe.crew(src_team).ok()?.world_rank(src_pe as usize).ok()?;
            pe.crew(dest_team).ok()?.world_ranks.iter().position(|&member| member == rank)
        };
        Ok(found().map_or(-1, |rank| rank as c_int))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_split_strided(
    parent_team: shmem_team_t,
    start: c_int,
    stride: c_int,
    size: c_int,
    config: *const shmem_team_config_t,
    config_mask: c_long,
    new_team: Option<&mut shmem_team_t>,
) -> c_int {
    let new_team = new_team.map(|handle| {
        *handle = null_mut();
        handle
    });
    // SAFETY: the caller vouches for the team and the configuration.
    attempt(c"shmem_team_split_strided", |pe| unsafe {
        let parent = &pe.crew(parent_team)?.team;
        let _call = parent.begin_exclusive_call()?;
        let new_team = required("new team", new_team).map_err(|error| parent.refuse(error))?;
        let size = enums::choose("team of size", size, |size| (size > 0).then_some(size))
            .map_err(|error| parent.refuse(error))?;
        let team = parent.split_strided(start as usize, stride as isize, size)?;
        *new_team = team.map_or(null_mut(), |team| pe.adopt(team, config, config_mask));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_split_2d(
    parent_team: shmem_team_t,
    xrange: c_int,
    xaxis_config: *const shmem_team_config_t,
    xaxis_mask: c_long,
    xaxis_team: Option<&mut shmem_team_t>,
    yaxis_config: *const shmem_team_config_t,
    yaxis_mask: c_long,
    yaxis_team: Option<&mut shmem_team_t>,
) -> c_int {
    let mut handles = [xaxis_team, yaxis_team];
    handles.iter_mut().flatten().for_each(|handle| **handle = null_mut());
    let [xaxis_team, yaxis_team] = handles;
    // SAFETY: the caller vouches for the team and the configurations.
    attempt(c"shmem_team_split_2d", |pe| unsafe {
        let parent = &pe.crew(parent_team)?.team;
        let _call = parent.begin_exclusive_call()?;
        let (xaxis_team, yaxis_team) = required("new team", xaxis_team.zip(yaxis_team))
            .map_err(|error| parent.refuse(error))?;
        let (row, column) = parent.split_2d(xrange.max(0) as usize)?;
        *xaxis_team = pe.adopt(row, xaxis_config, xaxis_mask);
        *yaxis_team = pe.adopt(column, yaxis_config, yaxis_mask);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_team_destroy(team: shmem_team_t) {
    tidy(c"shmem_team_destroy", |pe| {
        let crew = lock(&pe.crews).get_mut(&team.addr()).and_then(|crew| crew.take());
        match crew {
            Some(crew) => pe.world.team.quiet().and_then(|()| crew.team.close()),
            None if team.is_null() => Ok(()),
            None => Err(Error::Invalid("the team is predefined, or has been destroyed".into())),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_team_create_ctx(
    team: shmem_team_t,
    _options: c_long,
    ctx: Option<&mut shmem_ctx_t>,
) -> c_int {
    let Some(ctx) = ctx else { return 1 };
    *ctx = team.map_addr(|handle| if handle == 0 { 0 } else { handle | IS_CONTEXT }).cast();
    team.is_null().into()
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_ctx_create(options: c_long, ctx: Option<&mut shmem_ctx_t>) -> c_int {
    shmem_team_create_ctx(without_provenance_mut(WORLD), options, ctx)
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_ctx_destroy(ctx: shmem_ctx_t) {
    super::remote::shmem_ctx_quiet(ctx);
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_ctx_get_team(ctx: shmem_ctx_t, team: Option<&mut shmem_team_t>) -> c_int {
    let Some(team) = team else { return 1 };
    *team = team_of(ctx);
    ctx.is_null().into()
}
