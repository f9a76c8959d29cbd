//! One rank's share of a team: who its members are, how they stand, and whether it has failed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use symcoll_core::hosts::Hosts;
use symcoll_core::{Cause, DeviceErrors, Error, Failure, Halted, Result, Timeout, lock, log};

use crate::control::{Layout, Member};
use crate::memory::Region;
use crate::protocol::Doorbell;
use crate::{Abroad, Block, Job, Standing};

/// The call in which something happens, for messages.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// The call's name.
    pub call: &'static str,
    /// Its number, if it is a collective.
    pub sequence: Option<u64>,
}

impl From<&'static str> for Site {
    fn from(call: &'static str) -> Self {
        Self { call, sequence: None }
    }
}

/// One rank's share of a team. Any thread may use it.
pub struct Group {
    pub(crate) job: Arc<Job>,
    pub(crate) block: Block,
    pub(crate) layout: Layout,
    rank: usize,
    /// This rank's place among the members on its host.
    pub(crate) seat: usize,
    world_ranks: Box<[usize]>,
    span: Option<Box<Span>>,
    name: String,
    /// The teams that it was split from.
    pub(crate) ancestors: Vec<Weak<Self>>,
    /// Keeps two threads from writing this member's failure at once.
    failing: Mutex<()>,
    timeout: Mutex<Timeout>,
    /// The same limit, for waits to read without a lock.
    timeout_microseconds: AtomicU64,
    /// The windows that the team has allocated.
    windows: Mutex<Vec<Weak<Block>>>,
    is_in_call: AtomicBool,
}

/// Held by the one thread that is making a collective call on a team.
pub struct ExclusiveCall<'a>(&'a AtomicBool);

impl Drop for ExclusiveCall<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

/// What a team has only if it spans hosts.
struct Span {
    hosts: Hosts,
    abroad: Box<dyn Abroad>,
}

impl Group {
    /// A part of this team, whose `members` reserved `block` with [`Job::reserve_team`].
    pub fn child(self: &Arc<Self>, block: Block, members: &[usize], name: String) -> Arc<Self> {
        let ancestors = [&self.ancestors[..], &[Arc::downgrade(self)]].concat();
        let world_ranks = members.iter().map(|&member| self.world_ranks[member]).collect();
        Self::new(Arc::clone(&self.job), block, world_ranks, name, ancestors)
    }

    pub(crate) fn new(
        job: Arc<Job>,
        block: Block,
        world_ranks: Box<[usize]>,
        name: String,
        ancestors: Vec<Weak<Self>>,
    ) -> Arc<Self> {
        let rank = world_ranks.iter().take_while(|&&member| member != job.world_rank).count();
        let span =
            job.placement.as_ref().filter(|_| block.seats() < world_ranks.len()).map(|placement| {
                let hosts =
                    Hosts::new(world_ranks.iter().map(|&member| placement.hosts.host(member)));
                Box::new(Span { hosts, abroad: placement.network.team(block.key(), &world_ranks) })
            });
        let seat = span.as_ref().map_or(rank, |span| span.hosts.seat(rank));
        let (layout, failing) = (Layout::new(block.seats()), Mutex::new(()));
        let group = Arc::new(Self {
            timeout: Mutex::new(job.settings.timeout()),
            timeout_microseconds: AtomicU64::new(microseconds(job.settings.timeout)),
            windows: Mutex::default(),
            is_in_call: AtomicBool::new(false),
            job,
            block,
            layout,
            rank,
            seat,
            world_ranks,
            span,
            name,
            ancestors,
            failing,
        });
        group.job.teams().push(Arc::downgrade(&group));
        group.abroad().into_iter().for_each(|abroad| abroad.attach(&group));
        group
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
    pub fn seats(&self) -> usize {
        self.block.seats()
    }

    /// This rank's place among them.
    pub fn seat(&self) -> usize {
        self.seat
    }

    /// The seat of `rank`, if it is on this host.
    #[inline(always)]
    pub fn seat_of(&self, rank: usize) -> Option<usize> {
        let Some(hosts) = self.hosts() else { return Some(rank) };
        (hosts.host(rank) == hosts.host(self.rank)).then(|| hosts.seat(rank))
    }

    /// The rank that has `seat` on this host.
    pub(crate) fn rank_at(&self, seat: usize) -> usize {
        self.hosts().map_or(seat, |hosts| hosts.members(hosts.host(self.rank))[seat])
    }

    /// The team's hosts, if there are several.
    #[inline(always)]
    pub fn hosts(&self) -> Option<&Hosts> {
        self.span.as_ref().map(|span| &span.hosts)
    }

    /// The team's link to other hosts, if it has members there.
    #[inline(always)]
    pub fn abroad(&self) -> Option<&dyn Abroad> {
        self.span.as_ref().map(|span| &*span.abroad)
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

    #[inline(always)]
    pub(crate) fn job_seat(&self, seat: usize) -> usize {
        self.block.job_seat(seat)
    }

    /// How long this rank waits.
    pub fn timeout(&self) -> Duration {
        Duration::from_micros(self.timeout_microseconds.load(Relaxed))
    }

    /// [`Self::timeout`], and what set it.
    pub fn attributed_timeout(&self) -> Timeout {
        lock(&self.timeout).clone()
    }

    /// Changes the timeout, and returns what it was.
    pub fn set_timeout(&self, timeout: Timeout) -> Timeout {
        let mut current = lock(&self.timeout);
        self.timeout_microseconds.store(microseconds(timeout.limit), Relaxed);
        std::mem::replace(&mut current, timeout)
    }

    /// Marks this thread as the one that is making a collective call, unless another is.
    #[inline(always)]
    pub fn try_begin_call(&self) -> Option<ExclusiveCall<'_>> {
        (!self.is_in_call.swap(true, Acquire)).then(|| ExclusiveCall(&self.is_in_call))
    }

    /// Fails the team because two threads made collective calls at once. Their order would be left to
    /// chance, and so could differ between ranks.
    #[cold]
    pub fn fail_concurrent_calls(&self) -> Error {
        let reason = "two threads made collective calls on the team at once; give each thread its own, from split";
        self.error(
            self.fail(
                "a collective".into(),
                Cause::Aborted { rank: self.rank, reason: reason.into() },
            ),
        )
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
    pub(crate) fn has_window_at(&self, region: Region) -> bool {
        let windows = Vec::from_iter(lock(&self.windows).iter().filter_map(Weak::upgrade));
        let offset =
            |window: &Block| region.start().addr().wrapping_sub(window.address(self.seat).addr());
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
        if self.is_inherited() || self.member(0).verdict.load(Relaxed) != 0 {
            Err(Halted)
        } else {
            Ok(())
        }
    }

    /// Why [`Self::check`] refuses.
    #[cold]
    pub fn error(&self, _: Halted) -> Error {
        if self.is_inherited() {
            return Error::Forked;
        }
        // The caller may exit next, so another thread must first finish telling the other hosts.
        drop(lock(&self.failing));
        let holder = (self.member(0).verdict.load(Acquire) as usize).saturating_sub(1);
        let bytes = self.member(holder).failure.each_ref().map(|byte| byte.load(Relaxed));
        let unreadable =
            |_| Error::Invalid(format!("the state of team \"{}\" is corrupt", self.name));
        postcard::from_bytes(&bytes)
            .map_or_else(unreadable, |failure| Error::Team(Box::new(failure)))
    }

    /// Fails the team on every member, unless it has failed already.
    #[cold]
    pub fn fail(&self, site: Site, mut cause: Cause) -> Halted {
        shorten(&mut cause);
        let team = self.name[..self.name.floor_char_boundary(256)].into();
        let failure = Failure { call: site.call.into(), sequence: site.sequence, team, cause };
        self.record(&failure, self.abroad());
        // The caller may now reuse what it lent. A peer that reads those new bytes sees the verdict.
        fence(SeqCst);
        Halted
    }

    /// Fails the team on this host, for a failure that another has reported.
    pub fn adopt(&self, failure: &Failure) {
        self.record(failure, None);
    }

    /// Fails the team on this host, and tells those `abroad` if that was its first failure here.
    fn record(&self, failure: &Failure, abroad: Option<&dyn Abroad>) {
        // A forked child may have inherited the lock from a thread that it lacks.
        let _failing = self.check().is_ok().then(|| lock(&self.failing));
        if self.check().is_err() {
            return;
        }
        let bytes = postcard::to_allocvec(failure).unwrap_or_default();
        for (cell, byte) in self.member(self.seat).failure.iter().zip(bytes) {
            cell.store(byte, Relaxed);
        }
        let holder = self.seat as u32 + 1;
        let is_first = self.member(0).verdict.compare_exchange(0, holder, SeqCst, SeqCst).is_ok();
        self.wake_everyone();
        abroad.filter(|_| is_first).into_iter().for_each(|abroad| abroad.report(failure));
    }

    /// Says that this rank will do nothing more on the team, or on any if this is the world.
    pub fn close(&self) {
        self.raise(Member::LEFT | Member::CLOSED);
        if self.ancestors.is_empty() {
            self.job.announce_exit();
        }
    }

    /// Says that this rank is dropping the team in a panic, which its peers count as its death.
    pub fn abandon(&self) {
        self.raise(Member::PANICKED);
    }

    #[inline(always)]
    pub(crate) fn member(&self, seat: usize) -> &Member {
        self.block.region(seat).get(0)
    }

    /// The bell to ring after changing a seat's windows or pipes.
    #[inline(always)]
    pub(crate) fn doorbell(&self, seat: usize) -> &Doorbell {
        &self.job.presence(self.job_seat(seat)).doorbell
    }

    /// Whether a call that fails on a stream must keep that stream's later work from running.
    pub fn stops_stream(&self, is_borrowed: bool) -> bool {
        is_borrowed && self.job.settings.device_errors == DeviceErrors::Fatal
    }

    /// Prints the error of such a call, whatever the log level, and the `consequence`.
    pub fn log_fatal(&self, error: &Error, consequence: &str) {
        log::line(
            self.job.world_rank,
            format_args!(
                "{error}. Later work on the stream would read wrong values, so {consequence}. \
             To handle such errors yourself, set SYMCOLL_DEVICE_ERRORS=recoverable."
            ),
        );
    }

    /// Says that this rank has seen the team's failure, and returns whether every peer has too, or has gone.
    pub fn acknowledge_failure(&self) -> bool {
        self.raise(Member::HALTED);
        (0..self.size()).all(|rank| self.absence(rank, Member::HALTED).is_some())
    }

    pub(crate) fn raise(&self, flags: u32) {
        if self.is_inherited() {
            return;
        }
        let member = self.member(self.seat);
        let earlier = member.flags.fetch_or(flags, SeqCst);
        member.doorbell.ring();
        // Nothing that follows a member's leaving matters to other hosts.
        let is_news = earlier & Member::LEFT == 0 && flags != Member::HALTED;
        self.abroad().filter(|_| is_news).into_iter().for_each(|abroad| abroad.announce(flags));
    }

    /// Why `rank` will never act again, if it has died or raised one of the flags `gone`.
    pub fn absence(&self, rank: usize, gone: u32) -> Option<Cause> {
        let Standing { flags, has_ended, has_closed, is_cut_off, pid } = self.standing(rank);
        let meant_to = flags & (gone | Member::LEFT) != 0 || (has_ended && has_closed);
        if is_cut_off && !meant_to {
            return Some(Cause::Unreachable { rank, from: self.rank });
        }
        if flags & Member::PANICKED != 0 || (has_ended && !meant_to) {
            return Some(Cause::Died { rank, pid });
        }
        meant_to.then(|| Cause::Left { ranks: vec![rank] })
    }

    /// Whether `rank` has ended with neither this team nor its world closed.
    pub(crate) fn is_unclosed(&self, rank: usize) -> bool {
        let Standing { flags, has_ended, has_closed, .. } = self.standing(rank);
        has_ended && !has_closed && flags & Member::CLOSED == 0
    }

    fn standing(&self, rank: usize) -> Standing {
        let Some(seat) = self.seat_of(rank) else {
            return self.abroad().map(|abroad| abroad.standing(rank)).unwrap_or_default();
        };
        let presence = self.job.presence(self.job_seat(seat));
        // A rank raises its flags before it ends, so they are read after.
        let has_ended = presence.has_ended();
        let (flags, has_closed) = (self.member(seat).flags.load(SeqCst), presence.has_closed());
        Standing { flags, has_ended, has_closed, is_cut_off: false, pid: presence.pid() }
    }

    fn wake_everyone(&self) {
        for seat in 0..self.seats() {
            self.member(seat).doorbell.ring();
            self.doorbell(seat).ring();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.raise(Member::LEFT);
    }
}

fn microseconds(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Makes a cause fit in [`Member::failure`].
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
