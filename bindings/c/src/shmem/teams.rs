//! Team and context management.

use std::ffi::{CStr, c_int, c_long};
use std::ptr::{null_mut, without_provenance_mut};

use symcoll::{Error, Result, Team};
use symcoll_core::lock;

use super::errors::{run, run_cleanup};
use super::pe::{IS_CONTEXT, Pe, ShmemTeam, WORLD, shmem_ctx_t, shmem_team_t, team_of};
use crate::enums;
use crate::status::required;

#[repr(C)]
pub struct shmem_team_config_t {
    pub num_contexts: c_int,
}

const NUM_CONTEXTS: c_long = 1;

/// Stores a new team, and returns its handle.
unsafe fn register(
    pe: &Pe,
    team: Team,
    config: *const shmem_team_config_t,
    mask: c_long,
) -> shmem_team_t {
    // SAFETY: the configuration is read only if the mask says that it is there.
    let config = if mask & NUM_CONTEXTS != 0 { unsafe { config.as_ref() } } else { None };
    let entry =
        Box::new(Some(ShmemTeam::new(team, config.map_or(0, |config| config.num_contexts))));
    let mut teams = lock(&pe.teams);
    (&raw mut **teams.entry((&raw const *entry).addr()).or_insert(entry)).cast()
}

/// Returns 0 if `call` succeeds, and 1 for a bad argument or too little memory. Other errors end the job.
fn attempt(routine: &'static CStr, call: impl FnOnce(&Pe) -> Result<()>) -> c_int {
    run(routine, |pe| match call(pe) {
        Err(Error::Invalid(_) | Error::Exhausted(_)) => Ok(1),
        outcome => outcome.map(|()| 0),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_my_pe(team: shmem_team_t) -> c_int {
    run(c"shmem_team_my_pe", |pe| {
        // SAFETY: the C contract.
        Ok(unsafe { pe.team(team) }.map_or(-1, |entry| entry.team.rank() as c_int))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_n_pes(team: shmem_team_t) -> c_int {
    run(c"shmem_team_n_pes", |pe| {
        // SAFETY: the C contract.
        Ok(unsafe { pe.team(team) }.map_or(-1, |entry| entry.team.size() as c_int))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn shmem_team_get_config(
    team: shmem_team_t,
    config_mask: c_long,
    config: Option<&mut shmem_team_config_t>,
) -> c_int {
    attempt(c"shmem_team_get_config", |pe| {
        // SAFETY: the C contract.
        let entry = unsafe { pe.team(team) }?;
        if let Some(config) = config.filter(|_| config_mask & NUM_CONTEXTS != 0) {
            config.num_contexts = entry.contexts;
        }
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
        // SAFETY: the C contract.
        let found = || unsafe {
            let rank = pe.world_rank(src_team.cast(), src_pe).ok()?;
            pe.team(dest_team).ok()?.world_ranks.iter().position(|&member| member == rank)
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
    mut new_team: Option<&mut shmem_team_t>,
) -> c_int {
    new_team.iter_mut().for_each(|handle| **handle = null_mut());
    // SAFETY: the C contract.
    attempt(c"shmem_team_split_strided", |pe| unsafe {
        let parent = &pe.team(parent_team)?.team;
        let _call = parent.begin_exclusive_call()?;
        let new_team = required("new team", new_team).map_err(|error| parent.refuse(error))?;
        let size = enums::choose("team of size", size, |size| (size > 0).then_some(size))
            .map_err(|error| parent.refuse(error))?;
        let team = parent.split_strided(start as usize, stride as isize, size)?;
        *new_team = team.map_or(null_mut(), |team| register(pe, team, config, config_mask));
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
    // SAFETY: the C contract.
    attempt(c"shmem_team_split_2d", |pe| unsafe {
        let parent = &pe.team(parent_team)?.team;
        let _call = parent.begin_exclusive_call()?;
        let (xaxis_team, yaxis_team) = required("new team", xaxis_team.zip(yaxis_team))
            .map_err(|error| parent.refuse(error))?;
        let (row, column) = parent.split_2d(xrange.max(0) as usize)?;
        *xaxis_team = register(pe, row, xaxis_config, xaxis_mask);
        *yaxis_team = register(pe, column, yaxis_config, yaxis_mask);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_team_destroy(team: shmem_team_t) {
    run_cleanup(c"shmem_team_destroy", |pe| {
        let entry = lock(&pe.teams).get_mut(&team.addr()).and_then(|entry| entry.take());
        match entry {
            Some(entry) => pe.world.team.quiet().and_then(|()| entry.team.close()),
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
