//! One rank's share of a job: the heap, the roster of all ranks, and the cores.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use symcoll_core::limits::MAX_TEAMS;
use symcoll_core::pieces::SCRATCH;
use symcoll_core::rendezvous::{Identity, Meeting};
use symcoll_core::steps::Platform;
use symcoll_core::{Error, Result, Settings, lock, zeroed};
use symcoll_kernels::Processor;

use crate::control::Layout;
use crate::host::cores;
use crate::host::exit::at_exit;
use crate::keeper::{self, Keeper};
use crate::manners::Manners;
use crate::memory::{Heap, Mapping, Muscle, Region, Reservation, SharedFile};
use crate::protocol::Doorbell;
use crate::{Engine, Group, Placement};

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
    agreed: [AtomicU64; 3],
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
        for (word, (_, value)) in self.agreed.iter().zip(settings.shared()) {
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

/// Wakes the threads of one rank that wait on its windows or pipes.
pub struct Bell {
    roster: Arc<Mapping>,
    seat: usize,
}

impl Bell {
    /// Call it after the store that they may be waiting for.
    pub fn ring(&self) {
        row(&self.roster, self.seat).doorbell.ring();
    }
}

/// One rank's share of a job.
pub struct Job {
    /// This rank's settings.
    pub settings: Settings,
    /// What all ranks choose algorithms by.
    pub platform: Platform,
    /// Its place among the job's ranks on this host.
    pub(crate) seat: usize,
    pub(crate) world_rank: usize,
    pub(crate) placement: Option<Placement>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) muscle: Muscle,
    pub(crate) manners: Manners,
    pub(crate) last_cache: usize,
    /// Scratch buffers that no collective across hosts is using.
    pub scratch: Mutex<Vec<Vec<u8>>>,
    exit_hook: Once,
    teams: Mutex<Vec<Weak<Group>>>,
    roster: Arc<Mapping>,
}

impl Job {
    /// Meets the other ranks, and returns the engine of the team that holds them all.
    ///
    /// With a `placement`, `identity` covers only the ranks of this host.
    pub fn join(
        identity: &Identity,
        settings: Settings,
        placement: Option<Placement>,
    ) -> Result<Engine> {
        let (rank, size) = (identity.rank(), identity.size());
        let world_rank = placement.as_ref().map_or(rank, |placement| placement.rank);
        let roster_bytes = 0..size * size_of::<Presence>();
        let lacking = |what: &'static str| {
            move |error: io::Error| {
                Error::Exhausted(format!("rank {world_rank} needs {what}: {error}"))
            }
        };
        let (mut meeting, file) = Meeting::join(identity, &settings, || {
            let file = SharedFile::create().map_err(lacking("1 more file descriptor"))?;
            file.commit(roster_bytes.clone()).map_err(lacking("shared memory"))?;
            Ok(file.into())
        })?;
        let file = Arc::new(SharedFile::from(file));
        let (first_cache, last_cache) = cores::caches();

        let short_of = |error: Error| Error::Exhausted(format!("rank {world_rank} {error}"));
        let (roster, heap, reservation, scratch) = meeting.agree((|| {
            let scratch =
                placement.as_ref().map(|_| zeroed(SCRATCH)).transpose().map_err(short_of)?;
            let roster =
                Arc::new(Mapping::new(&file, roster_bytes).map_err(lacking("address space"))?);
            let keeper = Keeper::start(Arc::clone(&roster), rank * size_of::<Presence>())
                .map_err(lacking("a thread with a robust futex"))?;
            let ranks = Arc::clone(&roster);
            // Peers reuse what an ended rank held, so this one has not ended while it holds any block.
            let has_ended = Box::new(move |rank| {
                let _alive = &keeper;
                row(&ranks, rank).has_ended()
            });
            let heap = Arc::new(Heap::new(file, rank, size, settings.memory_limit, has_ended));
            let reservation = heap.reserve(Layout::new(size).bytes, size).map_err(short_of)?;
            row(&roster, rank).fill(&settings, &reservation, first_cache);
            Ok((roster, heap, reservation, scratch))
        })())?;

        let rows = Vec::from_iter((0..size).map(|rank| row(&roster, rank)));
        let parts =
            Vec::from_iter(rows.iter().map(|row| row.world.load(Relaxed) as usize).enumerate());
        let mut shared = settings.shared().into_iter().zip(&rows[0].agreed);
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
            scratch: Mutex::new(Vec::from_iter(scratch)),
            exit_hook: Once::new(),
            teams: Mutex::default(),
            settings,
            platform,
            seat: rank,
            world_rank,
            placement,
            heap,
            last_cache,
            roster,
        };
        let bell = || Bell { roster: Arc::clone(&job.roster), seat: rank };
        job.placement.iter().try_for_each(|placement| placement.network.start(bell()))?;
        let world_size = job.placement.as_ref().map_or(size, |placement| placement.hosts.size());
        Ok(Engine::new(Group::new(
            Arc::new(job),
            block,
            (0..world_size).collect(),
            "world".into(),
            Vec::new(),
        )))
    }

    /// Sets aside this rank's part of an allocation among `members` ranks.
    pub fn reserve(&self, bytes: usize, members: usize) -> Result<Reservation> {
        self.heap.reserve(bytes, members)
    }

    /// Sets aside this rank's part of a new team of `members` ranks.
    pub fn reserve_team(&self, members: usize) -> Result<Reservation> {
        if self.teams().len() >= MAX_TEAMS {
            return Err(Error::Exhausted(format!("is in {MAX_TEAMS} teams, which is the limit")));
        }
        self.reserve(Layout::new(members).bytes, members)
    }

    /// The teams that this rank is in.
    pub(crate) fn teams(&self) -> MutexGuard<'_, Vec<Weak<Group>>> {
        let mut teams = lock(&self.teams);
        teams.retain(|team| team.strong_count() > 0);
        teams
    }

    /// The team that allocated the window in which `region` lies, if it lies in one.
    pub(crate) fn owner_of_window(&self, region: Region) -> Option<Arc<Group>> {
        let teams = Vec::from_iter(self.teams().iter().filter_map(Weak::upgrade));
        teams.into_iter().find(|team| team.has_window_at(region))
    }

    /// Makes an exit with status 0 a clean shutdown. The rank does not count as ended before then.
    pub fn expect_exit(self: &Arc<Self>) {
        let job = Arc::clone(self);
        let hook = move |status| {
            if status == 0 {
                job.announce_exit();
            }
            std::mem::forget(job);
        };
        self.exit_hook.call_once(|| at_exit(hook));
    }

    /// Tells the peers that this rank has shut down cleanly, however its process ends.
    pub(crate) fn announce_exit(&self) {
        if self.heap.is_inherited() {
            return;
        }
        self.presence(self.seat).closed.store(1, Release);
        self.placement.iter().for_each(|placement| placement.network.expect_exit());
    }

    /// A rank of the world's seat in the job, if it is on this host.
    pub fn seat_of(&self, world_rank: usize) -> Option<usize> {
        let Some(Placement { rank, hosts, .. }) = &self.placement else { return Some(world_rank) };
        (hosts.host(world_rank) == hosts.host(*rank)).then(|| hosts.seat(world_rank))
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
