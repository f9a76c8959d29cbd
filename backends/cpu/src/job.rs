//! One rank's share of a job: the heap, the roster of all ranks, and the cores.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use symcoll_core::limits::MAX_TEAMS;
use symcoll_core::rendezvous::{Identity, Meeting};
use symcoll_core::steps::Platform;
use symcoll_core::{Algorithm, Error, Result, Settings};
use symcoll_kernels::Processor;

use crate::control::Layout;
use crate::host::cores;
use crate::keeper::{self, Keeper};
use crate::manners::Manners;
use crate::memory::{Heap, Mapping, Muscle, Reservation, SharedFile};
use crate::protocol::Doorbell;
use crate::{Engine, Group};

/// A rank's row in the roster.
#[repr(C)]
pub struct Presence {
    /// See [`keeper`].
    life: AtomicU32,
    closed: AtomicU32,
    pid: AtomicU32,
    /// Where its part of the world team lies.
    world: AtomicU64,
    /// The settings that all ranks must share.
    agreed: [AtomicU64; 2],
    first_cache: AtomicU64,
    /// The cores that it may use, a bit each.
    cores: [AtomicU64; 16],
    /// Rung by whoever changes this rank's windows or pipes.
    pub doorbell: Doorbell,
}

impl Presence {
    pub fn has_ended(&self) -> bool {
        keeper::has_ended(&self.life)
    }

    pub fn has_closed(&self) -> bool {
        self.closed.load(Acquire) != 0
    }

    pub fn pid(&self) -> u32 {
        self.pid.load(Relaxed)
    }

    fn fill(&self, settings: &Settings, world: &Reservation, first_cache: usize) {
        self.pid.store(std::process::id(), Relaxed);
        self.world.store(world.offset() as u64, Relaxed);
        self.first_cache.store(first_cache as u64, Relaxed);
        for (word, (_, value)) in self.agreed.iter().zip(agreed(settings)) {
            word.store(value, Relaxed);
        }
        for core in cores::allowed() {
            self.cores[core / 64].fetch_or(1 << (core % 64), Relaxed);
        }
    }

    fn allowed_cores(&self) -> Vec<usize> {
        let is_allowed = |core: &usize| self.cores[core / 64].load(Relaxed) >> (core % 64) & 1 == 1;
        (0..self.cores.len() * 64).filter(is_allowed).collect()
    }
}

fn agreed(settings: &Settings) -> [(&'static str, u64); 2] {
    let algorithm = settings.algorithm.map_or(0, |forced: Algorithm| forced as u64 + 1);
    [("SYMCOLL_ALGORITHM", algorithm), ("SYMCOLL_FIRST_CALL", settings.first_call)]
}

/// One rank's share of a job.
pub struct Job {
    /// This rank's settings.
    pub settings: Settings,
    /// What all ranks choose algorithms by.
    pub platform: Platform,
    pub(crate) rank: usize,
    pub(crate) heap: Arc<Heap>,
    pub(crate) muscle: Muscle,
    pub(crate) manners: Manners,
    pub(crate) last_cache: usize,
    teams: Mutex<Vec<Weak<Group>>>,
    roster: Arc<Mapping>,
    _keeper: Keeper,
}

impl Job {
    /// Meets the other ranks, and returns the engine of the team that holds them all.
    pub fn join(identity: &Identity, settings: Settings) -> Result<Engine> {
        let (rank, size) = (identity.rank(), identity.size());
        let roster_bytes = 0..size * size_of::<Presence>();
        let lacking = |what: &'static str| {
            move |error: io::Error| Error::Exhausted(format!("rank {rank} needs {what}: {error}"))
        };
        let (mut meeting, file) = Meeting::join(identity, &settings, || {
            let file = SharedFile::create().map_err(lacking("1 more file descriptor"))?;
            file.commit(roster_bytes.clone()).map_err(lacking("shared memory"))?;
            Ok(file.into())
        })?;
        let file = Arc::new(SharedFile::from(file));
        let (first_cache, last_cache) = cores::caches();

        let (roster, keeper, heap, reservation) = meeting.agree((|| {
            let roster =
                Arc::new(Mapping::new(&file, roster_bytes).map_err(lacking("address space"))?);
            let keeper = Keeper::start(Arc::clone(&roster), rank * size_of::<Presence>())
                .map_err(lacking("a thread with a robust futex"))?;
            let ranks = Arc::clone(&roster);
            let has_ended = Box::new(move |rank| row(&ranks, rank).has_ended());
            let heap = Arc::new(Heap::new(file, rank, size, settings.memory_limit, has_ended));
            let reservation = heap.reserve(Layout::new(size).bytes, size)?;
            row(&roster, rank).fill(&settings, &reservation, first_cache);
            Ok((roster, keeper, heap, reservation))
        })())?;

        let rows = Vec::from_iter((0..size).map(|rank| row(&roster, rank)));
        let parts =
            Vec::from_iter(rows.iter().map(|row| row.world.load(Relaxed) as usize).enumerate());
        let mut shared = agreed(&settings).into_iter().zip(&rows[0].agreed);
        let block =
            meeting.agree(match shared.find(|((_, ours), its)| *ours != its.load(Relaxed)) {
                Some(((name, _), _)) => {
                    Err(Error::Setting(format!("{name} differs between ranks 0 and {rank}")))
                }
                None => reservation.into_block(&parts),
            })?;

        let shares = cores::shares(&Vec::from_iter(rows.iter().map(|row| row.allowed_cores())));
        let platform = Platform {
            crowded: shares.iter().any(|&share| share < 1.0),
            first_cache: rows[0].first_cache.load(Relaxed) as usize,
            forced: settings.algorithm,
        };
        // This also heeds a control group's quota.
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = settings.threads.unwrap_or((shares[rank] as usize).clamp(1, usable));
        let job = Self {
            muscle: Muscle::new(Processor::detect(settings.simd), threads),
            manners: Manners::new(platform.crowded, shares[rank]),
            teams: Mutex::default(),
            settings,
            platform,
            rank,
            heap,
            last_cache,
            roster,
            _keeper: keeper,
        };
        Ok(Engine::new(Group::world(Arc::new(job), block)))
    }

    /// Sets aside this rank's part of an allocation among `members` ranks.
    pub fn reserve(&self, bytes: usize, members: usize) -> Result<Reservation> {
        self.heap.reserve(bytes, members)
    }

    /// Sets aside this rank's part of a new team of `members` ranks.
    pub fn reserve_team(&self, members: usize) -> Result<Reservation> {
        if self.teams().len() >= MAX_TEAMS {
            let rank = self.rank;
            return Err(Error::Exhausted(format!(
                "rank {rank} is in {MAX_TEAMS} teams, which is the limit"
            )));
        }
        self.reserve(Layout::new(members).bytes, members)
    }

    /// The teams that this rank is in.
    pub(crate) fn teams(&self) -> MutexGuard<'_, Vec<Weak<Group>>> {
        let mut teams = self.teams.lock().unwrap_or_else(PoisonError::into_inner);
        teams.retain(|team| team.strong_count() > 0);
        teams
    }

    /// Tells the peers that when this rank exits, it will have meant to.
    pub fn expect_exit(&self) {
        self.presence(self.rank).closed.store(1, Release);
    }

    #[inline(always)]
    pub(crate) fn presence(&self, rank: usize) -> &Presence {
        row(&self.roster, rank)
    }
}

#[inline(always)]
fn row(roster: &Mapping, rank: usize) -> &Presence {
    roster.region().get(rank * size_of::<Presence>())
}
