//! One rank's share of a team: who its members are, how they stand, and whether it has failed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use symcoll_core::{Cause, Error, Failure, Halted, Result};

use crate::control::{Layout, Member};
use crate::protocol::Doorbell;
use crate::{Block, Job};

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
    name: String,
    /// The teams that it was split from.
    pub(crate) ancestors: Vec<Weak<Self>>,
    /// Keeps two threads from writing this member's failure at once.
    failing: Mutex<()>,
    /// In microseconds.
    timeout: AtomicU64,
}

impl Group {
    /// The team of all ranks.
    pub(crate) fn world(job: Arc<Job>, block: Block) -> Arc<Self> {
        let rank = job.rank;
        Self::new(job, block, rank, "world".into(), Vec::new())
    }

    /// A part of this team, whose members reserved `block` with [`Job::reserve_team`].
    pub fn child(self: &Arc<Self>, block: Block, rank: usize, name: String) -> Arc<Self> {
        let ancestors = [&self.ancestors[..], &[Arc::downgrade(self)]].concat();
        Self::new(Arc::clone(&self.job), block, rank, name, ancestors)
    }

    pub(crate) fn new(
        job: Arc<Job>,
        block: Block,
        rank: usize,
        name: String,
        ancestors: Vec<Weak<Self>>,
    ) -> Arc<Self> {
        let (layout, failing) = (Layout::new(block.members()), Mutex::new(()));
        let timeout = AtomicU64::new(microseconds(job.settings.timeout));
        let group = Arc::new(Self { job, block, layout, rank, name, ancestors, failing, timeout });
        group.job.teams().push(Arc::downgrade(&group));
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
        self.block.members()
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

    /// A member's number in the job.
    #[inline(always)]
    pub fn job_rank(&self, rank: usize) -> usize {
        self.block.job_rank(rank)
    }

    /// How long this rank waits.
    pub fn timeout(&self) -> Duration {
        Duration::from_micros(self.timeout.load(Relaxed))
    }

    /// Changes [`Self::timeout`], and returns what it was.
    pub fn set_timeout(&self, timeout: Duration) -> Duration {
        Duration::from_micros(self.timeout.swap(microseconds(timeout), Relaxed))
    }

    /// Whether the caller is a forked child of this rank.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.job.heap.is_inherited()
    }

    /// Refuses a call on a failed team, or from a forked child.
    #[inline(always)]
    pub fn check(&self) -> Result<(), Halted> {
        if self.member(0).verdict.load(Relaxed) != 0 || self.is_inherited() {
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
        // A forked child may have inherited the lock from a thread that it lacks.
        if self.check().is_ok() {
            let _failing = self.failing.lock().unwrap_or_else(PoisonError::into_inner);
            if self.check().is_ok() {
                shorten(&mut cause);
                let team = self.name[..self.name.floor_char_boundary(256)].into();
                let failure =
                    Failure { call: site.call.into(), sequence: site.sequence, team, cause };
                let bytes = postcard::to_allocvec(&failure).unwrap_or_default();
                for (cell, byte) in self.member(self.rank).failure.iter().zip(bytes) {
                    cell.store(byte, Relaxed);
                }
                let holder = self.rank as u32 + 1;
                let _ = self.member(0).verdict.compare_exchange(0, holder, SeqCst, SeqCst);
                self.wake_everyone();
            }
        }
        // The caller may now reuse what it lent. A peer that reads those new bytes sees the verdict.
        fence(SeqCst);
        Halted
    }

    /// Says that this rank will do nothing more on the team, or on any if this is the world.
    pub fn close(&self) {
        self.raise(Member::LEFT | Member::CLOSED);
        if self.ancestors.is_empty() {
            self.job.expect_exit();
        }
    }

    /// Says that this rank is dropping the team in a panic, which its peers count as its death.
    pub fn abandon(&self) {
        self.raise(Member::PANICKED);
    }

    #[inline(always)]
    pub(crate) fn member(&self, rank: usize) -> &Member {
        self.block.region(rank).get(0)
    }

    /// The bell to ring after changing a member's windows or pipes.
    #[inline(always)]
    pub(crate) fn doorbell(&self, rank: usize) -> &Doorbell {
        &self.job.presence(self.job_rank(rank)).doorbell
    }

    pub(crate) fn raise(&self, flags: u32) {
        let member = self.member(self.rank);
        member.flags.fetch_or(flags, SeqCst);
        member.doorbell.ring();
    }

    /// Why `rank` will never act again, if it has died or raised one of the flags `gone`.
    pub(crate) fn absence(&self, rank: usize, gone: u32) -> Option<Cause> {
        let presence = self.job.presence(self.job_rank(rank));
        // A rank raises its flags before it ends, so they are read after.
        let has_ended = presence.has_ended();
        let flags = self.member(rank).flags.load(SeqCst);
        let meant_to = flags & (gone | Member::LEFT) != 0 || (has_ended && presence.has_closed());
        if flags & Member::PANICKED != 0 || (has_ended && !meant_to) {
            return Some(Cause::Died { rank, pid: presence.pid() });
        }
        meant_to.then(|| Cause::Left { ranks: vec![rank] })
    }

    /// Whether `rank` has ended with neither this team nor its world closed.
    pub(crate) fn is_unclosed(&self, rank: usize) -> bool {
        let presence = self.job.presence(self.job_rank(rank));
        presence.has_ended()
            && !presence.has_closed()
            && self.member(rank).flags.load(SeqCst) & Member::CLOSED == 0
    }

    fn wake_everyone(&self) {
        for rank in 0..self.size() {
            self.member(rank).doorbell.ring();
            self.doorbell(rank).ring();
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
        Cause::Left { ranks } | Cause::Timeout { awaited: ranks, .. } => ranks.truncate(512),
        _ => {}
    }
}
