//! One rank's state in a team: who the members are, whether they are alive, and the team's first
//! error.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};
use std::time::Duration;

use symcoll_core::topology::Topology;
use symcoll_core::{Cause, DeviceErrors, Error, Failure, Halted, Result, Timeout, lock, log};

use symcoll_core::limits::MAX_TEAMS;

use crate::host::exit::at_exit;
use crate::memory::{Block, Reservation, Source};
use crate::{Doorbell, Job, Member, PeerState, RemotePeers, Waker};

/// One rank's link to the other hosts of its job. Dropping it ends the rank, as they see it.
pub trait Network: Send + Sync {
    /// Starts to serve the other hosts. It calls `waker` whenever something has arrived.
    fn start(&self, waker: Waker) -> Result<()>;

    /// This rank's side of the team called `id`, whose members have these ranks in the world.
    fn team(&self, id: u64, world_ranks: &[usize], group: Weak<Group>) -> Box<dyn RemotePeers>;

    /// Tells the other hosts that this rank has shut down cleanly.
    fn announce_exit(&self);
}

/// What a rank has in addition when its job spans hosts.
pub struct Placement {
    /// The world's hosts.
    pub hosts: Topology,
    /// Its link to the others.
    pub network: Box<dyn Network>,
}

/// What all the teams of one rank share, apart from the [`Job`].
pub(crate) struct World {
    placement: Option<Placement>,
    teams: Mutex<Vec<Weak<Group>>>,
    exit_hook: Once,
}

/// The call that an error or a warning names.
#[derive(Clone, Copy, Debug)]
pub struct CallSite {
    /// The call's name.
    pub call: &'static str,
    /// Its number, if it is a collective.
    pub sequence: Option<u64>,
}

impl From<&'static str> for CallSite {
    fn from(call: &'static str) -> Self {
        Self { call, sequence: None }
    }
}

/// One rank's state in a team. Any thread may use it.
pub struct Group {
    world: Arc<World>,
    pub(crate) job: Arc<Job>,
    pub(crate) block: Block,
    rank: usize,
    /// This rank's place among the members on its host.
    pub(crate) local_rank: usize,
    world_ranks: Box<[usize]>,
    span: Option<Box<Span>>,
    name: String,
    /// The teams that it was split from.
    pub(crate) ancestors: Vec<Weak<Self>>,
    /// Keeps two threads from writing this member's failure at once.
    failing: Mutex<()>,
    timeout: Mutex<Timeout>,
    /// The windows that the team has allocated.
    windows: Mutex<Vec<Weak<Block>>>,
    is_in_call: AtomicBool,
    has_engine: AtomicBool,
}

/// Held by the one thread that is making a collective call on a team.
pub struct ExclusiveCall<'a>(&'a AtomicBool);

impl Drop for ExclusiveCall<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

/// The state that only a team on several hosts has.
struct Span {
    hosts: Topology,
    remote: Box<dyn RemotePeers>,
}

impl Group {
    pub(crate) fn world(
        job: Job,
        placement: Option<Placement>,
        block: Block,
        size: usize,
    ) -> Arc<Self> {
        let world = World { placement, teams: Mutex::default(), exit_hook: Once::new() };
        Self::new((Arc::new(world), Arc::new(job)), block, 0..size, "world".into(), Vec::new())
    }

    /// A part of this team, whose `members` reserved `block` with [`Self::reserve_team`].
    pub fn child(self: &Arc<Self>, block: Block, members: &[usize], name: String) -> Arc<Self> {
        self.derive(block, members, name, [&self.ancestors[..], &[Arc::downgrade(self)]].concat())
    }

    pub(crate) fn derive(
        &self,
        block: Block,
        members: &[usize],
        name: String,
        ancestors: Vec<Weak<Self>>,
    ) -> Arc<Self> {
        let world_ranks = members.iter().map(|&member| self.world_ranks[member]);
        Self::new(
            (Arc::clone(&self.world), Arc::clone(&self.job)),
            block,
            world_ranks,
            name,
            ancestors,
        )
    }

    fn new(
        (world, job): (Arc<World>, Arc<Job>),
        block: Block,
        world_ranks: impl Iterator<Item = usize>,
        name: String,
        ancestors: Vec<Weak<Self>>,
    ) -> Arc<Self> {
        let world_ranks = Box::from_iter(world_ranks);
        let rank = world_ranks.iter().take_while(|&&member| member != job.world_rank).count();
        let group = Arc::new_cyclic(|group| {
            let placement =
                world.placement.as_ref().filter(|_| block.local_size() < world_ranks.len());
            let span = placement.map(|Placement { hosts, network }| {
                let hosts = Topology::new(world_ranks.iter().map(|&member| hosts.host(member)));
                Box::new(Span {
                    hosts,
                    remote: network.team(block.key(), &world_ranks, group.clone()),
                })
            });
            let local_rank = span.as_ref().map_or(rank, |span| span.hosts.local_rank(rank));
            Self {
                timeout: Mutex::new(job.settings.timeout()),
                windows: Mutex::default(),
                is_in_call: AtomicBool::new(false),
                has_engine: AtomicBool::new(false),
                job,
                block,
                world,
                rank,
                local_rank,
                world_ranks,
                span,
                name,
                ancestors,
                failing: Mutex::new(()),
            }
        });
        group.teams().push(Arc::downgrade(&group));
        // Acts on any failure that another host reported before this rank had formed the team.
        group.remote().into_iter().for_each(|remote| remote.set_waiting(false));
        group
    }

    /// Reserves this rank's part of a new team that has `members` on this host.
    pub fn reserve_team(&self, members: usize) -> Result<Reservation> {
        if self.teams().len() >= MAX_TEAMS {
            return Err(Error::Exhausted(format!("is in {MAX_TEAMS} teams, which is the limit")));
        }
        self.job.reserve((self.job.team_bytes)(members), members)
    }

    /// The teams that this rank is in.
    pub(crate) fn teams(&self) -> MutexGuard<'_, Vec<Weak<Self>>> {
        let mut teams = lock(&self.world.teams);
        teams.retain(|team| team.strong_count() > 0);
        teams
    }

    /// The team that allocated the window in which `bytes` lie, if they lie in one.
    pub fn owner_of_window(&self, bytes: Source) -> Option<Arc<Self>> {
        let teams = Vec::from_iter(self.teams().iter().filter_map(Weak::upgrade));
        teams.into_iter().find(|team| team.has_window_at(bytes))
    }

    /// Makes an exit with status 0 a clean shutdown. The rank does not count as ended before then.
    pub fn expect_exit(&self) {
        let (world, job) = (Arc::clone(&self.world), Arc::clone(&self.job));
        let hook = move |status| {
            if status == 0 {
                announce_exit(&world, &job);
            }
            std::mem::forget((world, job));
        };
        self.world.exit_hook.call_once(|| at_exit(hook));
    }

    /// This rank's number in the team.
    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    /// The number of members on this host.
    #[inline(always)]
    pub fn local_size(&self) -> usize {
        self.block.local_size()
    }

    /// This rank's number among the members on this host.
    #[inline(always)]
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The local rank of `rank`, if it is on this host.
    #[inline(always)]
    pub fn local_rank_of(&self, rank: usize) -> Option<usize> {
        let Some(hosts) = self.hosts() else { return Some(rank) };
        (hosts.host(rank) == hosts.host(self.rank)).then(|| hosts.local_rank(rank))
    }

    /// The rank that has `local_rank` on this host.
    pub fn rank_of_local(&self, local_rank: usize) -> usize {
        self.hosts().map_or(local_rank, |hosts| hosts.members(hosts.host(self.rank))[local_rank])
    }

    /// The team's hosts, if there are several.
    #[inline(always)]
    pub fn hosts(&self) -> Option<&Topology> {
        self.span.as_ref().map(|span| &span.hosts)
    }

    /// The team's link to other hosts, if it has members there.
    #[inline(always)]
    pub fn remote(&self) -> Option<&dyn RemotePeers> {
        self.span.as_ref().map(|span| &*span.remote)
    }

    /// The team's name in messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The job that the team is part of.
    #[inline(always)]
    pub fn job(&self) -> &Arc<Job> {
        &self.job
    }

    /// Each member's rank in the world.
    pub fn world_ranks(&self) -> &[usize] {
        &self.world_ranks
    }

    /// The host rank of the member that has `local_rank`.
    #[inline(always)]
    pub fn host_rank(&self, local_rank: usize) -> usize {
        self.block.host_rank(local_rank)
    }

    /// How long this rank waits.
    pub fn timeout(&self) -> Duration {
        lock(&self.timeout).limit
    }

    /// [`Self::timeout`], and what set it.
    pub fn attributed_timeout(&self) -> Timeout {
        lock(&self.timeout).clone()
    }

    /// Changes the timeout, and returns what it was.
    pub fn set_timeout(&self, timeout: Timeout) -> Timeout {
        std::mem::replace(&mut lock(&self.timeout), timeout)
    }

    /// Returns true only once. Two engines on one team would number their calls alike.
    pub fn claim_engine(&self) -> bool {
        !self.has_engine.swap(true, Relaxed)
    }

    /// Marks this thread as the one that is making a collective call, unless another is.
    #[inline(always)]
    pub fn try_begin_call(&self) -> Option<ExclusiveCall<'_>> {
        (!self.is_in_call.swap(true, Acquire)).then(|| ExclusiveCall(&self.is_in_call))
    }

    /// Fails the team because two threads made collective calls at once. Their order would be left
    /// to chance, and so could differ between ranks.
    #[cold]
    pub fn fail_concurrent_calls(&self) -> Error {
        let reason = "two threads made collective calls on the team at once; give each thread its own, from split";
        let cause = Cause::Aborted { rank: self.rank, reason: reason.into() };
        self.error(self.fail("a collective".into(), cause))
    }

    /// Notes that `block` is one of this team's windows.
    pub fn add_window(&self, block: &Arc<Block>) {
        let mut windows = lock(&self.windows);
        if windows.len() == windows.capacity() {
            windows.retain(|window| window.strong_count() > 0);
            let live = windows.len();
            windows.reserve(live);
        }
        windows.push(Arc::downgrade(block));
    }

    /// Whether `region` lies in this rank's part of one of the team's windows.
    fn has_window_at(&self, region: Source) -> bool {
        let windows = Vec::from_iter(lock(&self.windows).iter().filter_map(Weak::upgrade));
        let offset = |window: &Block| {
            region.start().addr().wrapping_sub(window.address(self.local_rank).addr())
        };
        windows.iter().any(|window| offset(window) < window.bytes())
    }

    /// Whether the caller is a forked child of this rank.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.job.heap.is_inherited()
    }

    /// Refuses a call on a failed team, or from a forked child.
    #[inline(always)]
    pub fn check(&self) -> Result<(), Halted> {
        if self.is_inherited() || self.member(0).first_error.load(Relaxed) != 0 {
            Err(Halted)
        } else {
            Ok(())
        }
    }

    /// The error behind a refusal by [`Self::check`].
    #[cold]
    pub fn error(&self, _: Halted) -> Error {
        if self.is_inherited() {
            return Error::Forked;
        }
        // The caller may exit next, so another thread must first finish telling the other hosts.
        drop(lock(&self.failing));
        let holder = (self.member(0).first_error.load(Acquire) as usize).saturating_sub(1);
        let bytes = self.member(holder).failure.each_ref().map(|byte| byte.load(Relaxed));
        let unreadable =
            |_| Error::Invalid(format!("the state of team \"{}\" is corrupt", self.name));
        postcard::from_bytes(&bytes)
            .map_or_else(unreadable, |failure| Error::Team(Box::new(failure)))
    }

    /// Fails the team on every member, unless it has failed already.
    #[cold]
    pub fn fail(&self, site: CallSite, mut cause: Cause) -> Halted {
        shorten(&mut cause);
        let team = self.name[..self.name.floor_char_boundary(256)].into();
        let failure = Failure { call: site.call.into(), sequence: site.sequence, team, cause };
        self.record(&failure, self.remote());
        // The caller may now reuse the buffers that it published. A peer that reads their new
        // contents must also see the error.
        fence(SeqCst);
        Halted
    }

    /// [`Self::fail`] because this rank gives up, for `reason`.
    #[cold]
    pub fn abort(&self, reason: &str) -> Halted {
        self.fail("abort".into(), Cause::Aborted { rank: self.rank, reason: reason.into() })
    }

    /// Fails the team on this host, for a failure that another has reported.
    pub fn adopt(&self, failure: &Failure) {
        self.record(failure, None);
    }

    /// Records the team's first error on this host, and then reports it through `remote`.
    fn record(&self, failure: &Failure, remote: Option<&dyn RemotePeers>) {
        // A forked child may have inherited this lock while it was held, so it must not take it.
        let _failing = self.check().is_ok().then(|| lock(&self.failing));
        if self.check().is_err() {
            return;
        }
        let bytes = postcard::to_allocvec(failure).unwrap_or_default();
        for (cell, byte) in self.member(self.local_rank).failure.iter().zip(bytes) {
            cell.store(byte, Relaxed);
        }
        let holder = self.local_rank as u32 + 1;
        let is_first =
            self.member(0).first_error.compare_exchange(0, holder, SeqCst, SeqCst).is_ok();
        self.wake_everyone();
        remote.filter(|_| is_first).into_iter().for_each(|remote| remote.report(failure));
    }

    /// Tells the peers that this rank has left the team cleanly, or the whole job if this is the
    /// world.
    pub fn close(&self) {
        self.raise(Member::LEFT | Member::CLOSED);
        if self.ancestors.is_empty() {
            announce_exit(&self.world, &self.job);
        }
    }

    /// Tells the peers that this rank is dropping the team in a panic, which counts as its death.
    pub fn abandon(&self) {
        self.raise(Member::PANICKED);
    }

    /// Whether the process of the member that has `local_rank` has ended.
    pub fn has_ended(&self, local_rank: usize) -> bool {
        self.job.process(self.host_rank(local_rank)).has_ended()
    }

    /// The state of the member that has `local_rank`.
    #[inline(always)]
    pub(crate) fn member(&self, local_rank: usize) -> &Member {
        self.block.region(local_rank).get(0)
    }

    /// The doorbell to ring after changing a member's windows or FIFOs.
    #[inline(always)]
    pub fn doorbell(&self, local_rank: usize) -> &Doorbell {
        &self.job.process(self.host_rank(local_rank)).doorbell
    }

    /// Whether a call that fails on a stream must keep that stream's later work from running.
    pub fn stops_stream(&self, is_borrowed: bool) -> bool {
        is_borrowed && self.job.settings.device_errors == DeviceErrors::Fatal
    }

    /// Prints the error of such a call, whatever the log level, and the `consequence`.
    pub fn log_fatal(&self, error: &Error, consequence: &str) {
        log::fatal(
            self.job.world_rank,
            format_args!(
                "{error}. Later work on the stream would read wrong values, so {consequence}. \
             To handle such errors yourself, set SYMCOLL_DEVICE_ERRORS=recoverable."
            ),
        );
    }

    /// Tells the peers that this rank has seen the team's failure, and returns whether each of them
    /// has seen it too or has gone.
    pub fn acknowledge_failure(&self) -> bool {
        self.raise(Member::ACKNOWLEDGED);
        (0..self.size()).all(|rank| self.exit_cause(rank, Member::ACKNOWLEDGED).is_some())
    }

    /// Tells the peers that this rank will make no more collective calls.
    pub fn retire(&self) {
        self.raise(Member::RETIRED);
    }

    pub(crate) fn raise(&self, flags: u32) {
        if self.is_inherited() {
            return;
        }
        let member = self.member(self.local_rank);
        let earlier = member.flags.fetch_or(flags, SeqCst);
        member.doorbell.ring();
        // Other hosts need no flags from a member that has left.
        let must_announce = earlier & Member::LEFT == 0 && flags != Member::ACKNOWLEDGED;
        self.remote()
            .filter(|_| must_announce)
            .into_iter()
            .for_each(|remote| remote.announce(flags));
    }

    /// Why `rank` will never signal again, if it has died or has raised one of the flags in `gone`.
    pub fn exit_cause(&self, rank: usize, gone: u32) -> Option<Cause> {
        let PeerState { flags, has_ended, has_closed, is_cut_off, pid } = self.peer_state(rank);
        let is_clean = flags & (gone | Member::LEFT) != 0 || (has_ended && has_closed);
        if is_cut_off && !is_clean {
            return Some(Cause::Unreachable { rank, from: self.rank });
        }
        if flags & Member::PANICKED != 0 || (has_ended && !is_clean) {
            return Some(Cause::Died { rank, pid });
        }
        is_clean.then(|| Cause::Left { ranks: vec![rank] })
    }

    /// Whether `rank` has ended with neither this team nor its world closed.
    pub(crate) fn is_unclosed(&self, rank: usize) -> bool {
        let PeerState { flags, has_ended, has_closed, .. } = self.peer_state(rank);
        has_ended && !has_closed && flags & Member::CLOSED == 0
    }

    fn peer_state(&self, rank: usize) -> PeerState {
        let Some(local_rank) = self.local_rank_of(rank) else {
            return self.remote().map(|remote| remote.peer_state(rank)).unwrap_or_default();
        };
        let process = self.job.process(self.host_rank(local_rank));
        // A rank raises its flags before it ends, so they are read after.
        let has_ended = process.has_ended();
        let (flags, has_closed) =
            (self.member(local_rank).flags.load(SeqCst), process.has_closed());
        PeerState { flags, has_ended, has_closed, is_cut_off: false, pid: process.pid() }
    }

    /// Wakes this rank's other threads, for which one thread has moved a message.
    pub fn wake_own_threads(&self) {
        if !self.is_inherited() {
            self.doorbell(self.local_rank).ring();
        }
    }

    fn wake_everyone(&self) {
        for local_rank in 0..self.local_size() {
            self.member(local_rank).doorbell.ring();
            self.doorbell(local_rank).ring();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.raise(Member::LEFT);
    }
}

/// Tells the peers that this rank has shut down cleanly, however its process ends.
fn announce_exit(world: &World, job: &Job) {
    if !job.heap.is_inherited() {
        job.process(job.local_rank).closed.store(1, Release);
        world.placement.iter().for_each(|placement| placement.network.announce_exit());
    }
}

/// Truncates a cause so that it fits in [`Member::failure`].
fn shorten(cause: &mut Cause) {
    match cause {
        Cause::Aborted { reason, .. } => reason.truncate(reason.floor_char_boundary(1024)),
        Cause::Left { ranks } => ranks.truncate(512),
        Cause::Timeout { awaited, set_by, .. } => {
            awaited.truncate(512);
            set_by.truncate(set_by.floor_char_boundary(256));
        }
        _ => {}
    }
}
