//! Initialisation and finalisation.

use std::env;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Release, SeqCst};
use std::sync::{Mutex, PoisonError};

use symcoll::{Error, Launcher, LogLevel, Result, Settings};
use symcoll_core::lock;

use super::errors::{or_exit, run};
use super::exit::{IS_EXITING, Watcher};
use super::globals::Globals;
use super::pe::{PE, Pe, ShmemTeam};

const THREAD_MULTIPLE: c_int = 3;

const VARIABLES: &str = "\
SHMEM_VERSION         prints the library's version
SHMEM_INFO            prints this
SHMEM_SYMMETRIC_SIZE  is only checked, as the heap grows on demand
SHMEM_DEBUG           logs each collective, as SYMCOLL_LOG=debug does";

fn initialise() -> Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _starting = lock(&STARTING);
    if let Some(pe) = Pe::get() {
        pe.depth.fetch_add(1, SeqCst);
        return Ok(());
    }
    let world = symcoll::init_with(&Launcher::identity()?, settings()?)?;
    let version = concat!("OpenSHMEM 1.6, by symcoll ", env!("CARGO_PKG_VERSION"));
    for (name, text) in [("SHMEM_VERSION", version), ("SHMEM_INFO", VARIABLES)] {
        if world.rank() == 0 && env::var_os(name).is_some() {
            println!("{text}");
        }
    }
    let shared = ShmemTeam::new(world.split(world.hosts()[world.rank()], 0)?, 0);
    let (globals, watcher) = (Globals::share(&world)?, Watcher::start(world.context())?);
    let pe = Pe {
        watcher,
        globals,
        world: ShmemTeam::new(world, 0),
        shared,
        heap: Default::default(),
        teams: Mutex::default(),
        locks: Mutex::default(),
        depth: 1.into(),
    };
    PE.store(Box::into_raw(Box::new(pe)), Release);
    Ok(())
}

fn settings() -> Result<Settings> {
    let size = env::var("SHMEM_SYMMETRIC_SIZE").unwrap_or_default().to_lowercase();
    // The standard ignores whatever follows the unit.
    let number = size.split(['k', 'm', 'g', 't']).next().unwrap_or_default().trim();
    if !size.trim().is_empty() && !number.parse().is_ok_and(|number: f64| number >= 0.0) {
        return Err(Error::Setting(format!(
            "SHMEM_SYMMETRIC_SIZE={size:?}: expected a size such as 64M"
        )));
    }
    let mut settings = Settings::default();
    if env::var_os("SHMEM_DEBUG").is_some() {
        settings.log = LogLevel::Debug;
    }
    settings.with_env()
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_init() {
    or_exit(c"shmem_init", initialise);
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_init_thread(_requested: c_int, provided: Option<&mut c_int>) -> c_int {
    shmem_query_thread(provided);
    or_exit(c"shmem_init_thread", || {
        Ok(initialise().inspect_err(|error| eprintln!("symcoll: {error}")).is_err().into())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_query_thread(provided: Option<&mut c_int>) {
    provided.into_iter().for_each(|level| *level = THREAD_MULTIPLE);
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_query_initialized(initialized: Option<&mut c_int>) {
    initialized.into_iter().for_each(|answer| *answer = Pe::get().is_some().into());
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_finalize() {
    // An exit handler may call this while the job is ending, or in a forked child.
    let is_forked = Pe::get().is_some_and(|pe| pe.world.team.check() == Err(Error::Forked));
    let leave = |pe: &Pe| pe.world.team.barrier().map(|()| pe.depth.fetch_sub(1, SeqCst));
    if IS_EXITING.get() || is_forked || run(c"shmem_finalize", leave) > 1 {
        return;
    }
    or_exit(c"shmem_finalize", || {
        // SAFETY: it came from a box, and no other call may be under way.
        let Pe { watcher, globals, world, heap, shared, teams, .. } =
            *unsafe { Box::from_raw(PE.swap(std::ptr::null_mut(), AcqRel)) };
        drop((watcher, globals, heap));
        let teams = teams.into_inner().unwrap_or_else(PoisonError::into_inner);
        let teams = teams.into_values().flat_map(|entry| *entry);
        teams.chain([shared, world]).try_for_each(|entry| entry.team.close())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_my_pe() -> c_int {
    run(c"shmem_my_pe", |pe| Ok(pe.world.team.rank() as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_n_pes() -> c_int {
    run(c"shmem_n_pes", |pe| Ok(pe.world.team.size() as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn shmem_pe_accessible(pe: c_int) -> c_int {
    (0..shmem_n_pes()).contains(&pe).into()
}
