//! Joining a job.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;

use symcoll_core::lock;
use symcoll_cpu::team_bytes;
use symcoll_runtime::bootstrap::LocalityProbe;

use crate::{Error, Identity, JobId, Launcher, Result, Settings, Team, Transport};

/// Joins this process's job, and returns the world: the team of all its ranks.
///
/// It recognises `symcoll run`, torchrun, mpirun and srun. Without a launcher the world has one
/// rank. Settings come from the environment.
pub fn init() -> Result<Team> {
    init_with(&Launcher::identity()?, Settings::from_env()?)
}

/// [`init`] for a framework that starts its own ranks, and passes them a [`JobId`].
///
/// ```
/// use symcoll::{Identity, JobId, Settings};
///
/// let id = JobId::random()?.as_str().to_owned(); // made once, and sent to every rank
/// let world = symcoll::init_with(&Identity::new(id.into(), 0, 1)?, Settings::from_env()?)?;
/// assert_eq!(world.size(), 1);
/// # Ok::<(), symcoll::Error>(())
/// ```
pub fn init_with(identity: &Identity, settings: Settings) -> Result<Team> {
    let may_span = identity.venue().is_some() || settings.transport == Transport::Fabric;
    if !may_span || identity.size() == 1 {
        return symcoll_runtime::join(identity, settings, None, team_bytes).map(Team::new);
    }
    #[cfg(feature = "fabric")]
    return symcoll_fabric::join(identity, settings, team_bytes).map(Team::new);
    #[cfg(not(feature = "fabric"))]
    Err(Error::Startup("a job across hosts needs symcoll's `fabric` feature".into()))
}

/// Runs `rank` on each of `size` new threads, which form a world, and returns their results.
///
/// ```
/// let sums = symcoll::run_threads(3, symcoll::Settings::default(), |world| {
///     let mut sum = [world.rank() as u32];
///     world.allreduce_in_place(&mut sum, symcoll::Op::Sum)?;
///     Ok(sum[0])
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # Ok::<(), symcoll::Error>(())
/// ```
pub fn run_threads<R: Send>(
    size: usize,
    settings: Settings,
    rank: impl Fn(Team) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let job = JobId::random()?;
    let identities = (0..size.max(1)).map(|rank| Identity::new(job.clone(), rank, size));
    let identities = identities.collect::<Result<Vec<_>>>()?;
    // A tombstone tells the other ranks to stop waiting for one that could not start.
    let exit_markers = Mutex::new(Vec::new());
    let mark_exited = |rank| lock(&exit_markers).extend(LocalityProbe::exit_marker(&job, rank));
    thread::scope(|scope| {
        let start = |identity: Identity| {
            let (number, settings, rank) = (identity.rank(), settings.clone(), &rank);
            let join = move || init_with(&identity, settings).inspect_err(|_| mark_exited(number));
            thread::Builder::new()
                .name(format!("rank {number}"))
                .spawn_scoped(scope, move || rank(join()?))
                .inspect_err(|_| mark_exited(number))
                .map_err(|error| Error::Exhausted(format!("cannot start {size} threads: {error}")))
        };
        let threads = identities.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        // A rank's panic takes precedence over the errors that it caused on the other ranks.
        let joined = threads.into_iter().map(|it| it.join().unwrap_or_else(|it| resume_unwind(it)));
        Vec::from_iter(joined).into_iter().collect()
    })
}
