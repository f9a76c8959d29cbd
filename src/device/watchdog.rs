//! Carries failures between a rank's kernels and its team.
//!
//! A kernel cannot ask whether a peer is alive, and a team cannot see what a kernel found. So a
//! slow kernel leaves word in host memory, and a thread reads it, and tells the kernel when to stop.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use symcoll_core::{RankList, Signature, log};
use symcoll_cpu::{Group, Site};
use symcoll_gpu::HostStatus;
use symcoll_gpu::layout::{MAX_RANKS, NONE, Status, join_signature};

use crate::{Cause, Error, Result};

const TICK: Duration = Duration::from_millis(10);

pub(super) struct Watchdog {
    pub watch: Arc<Watch>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

pub(super) struct Watch {
    pub status: HostStatus,
    group: Arc<Group>,
}

impl Watchdog {
    pub fn start(status: HostStatus, group: Arc<Group>) -> Result<Self> {
        let (watch, (stop, stopped)) = (Arc::new(Watch { status, group }), mpsc::channel());
        let shared = Arc::clone(&watch);
        let run = move || {
            let mut stall = Stall::default();
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                shared.review(&mut stall);
                let _ = shared.check();
            }
        };
        let thread = thread::Builder::new().name("symcoll-watchdog".into()).spawn(run);
        let thread = thread
            .map_err(|error| Error::Exhausted(format!("cannot start 1 more thread: {error}")))?;
        Ok(Self { watch, thread: Some((stop, thread)) })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// What the last look at a waiting kernel showed.
#[derive(Default)]
struct Stall {
    since: Option<Instant>,
    has_warned: bool,
    /// Whom it was waiting for, and why that could not end.
    obstacle: Option<(usize, Cause)>,
}

impl Watch {
    /// The team's failure, after taking in any that a kernel has reported.
    pub fn check(&self) -> Result<()> {
        if self.status.problem.load(Acquire) != 0 && self.group.check().is_ok() {
            self.group.fail(self.site(), self.reported());
        }
        self.group.check().map_err(|halted| {
            // A forked child does not have the status page.
            if !self.group.is_inherited() {
                self.status.aborted.store(1, Relaxed);
            }
            self.group.error(halted)
        })
    }

    fn review(&self, stall: &mut Stall) {
        let is_stalled = |&awaited: &usize| self.status.stalled[awaited].swap(0, Relaxed) != 0;
        let awaited = Vec::from_iter((0..=MAX_RANKS).filter(is_stalled));
        if awaited.is_empty() {
            return *stall = Stall::default();
        }
        // A rank may have signalled just before it went, so the wait must outlast a second look.
        if let Some((_, cause)) = stall.obstacle.take().filter(|(rank, _)| awaited.contains(rank)) {
            self.group.fail(self.site(), cause);
        }
        let peer = |rank| Some(rank).filter(|&rank| rank < MAX_RANKS);
        stall.obstacle =
            awaited.iter().find_map(|&rank| Some((rank, self.group.obstacle_at_home(peer(rank))?)));

        let (waited, settings) =
            (stall.since.get_or_insert_with(Instant::now).elapsed(), &self.group.job().settings);
        if waited >= settings.warn_after
            && settings.log >= log::Level::Warn
            && !std::mem::replace(&mut stall.has_warned, true)
        {
            let (call, team, awaited) = (
                self.site().call,
                self.group.name(),
                Vec::from_iter(awaited.into_iter().filter_map(peer)),
            );
            let awaited = RankList(&awaited);
            log::line(
                self.group.job_rank(self.group.rank()),
                format_args!(
                    "{call} on team \"{team}\" has waited {waited:.1?} on the device for {awaited}"
                ),
            );
        }
    }

    fn site(&self) -> Site {
        let [head, number] = self.status.call.each_ref().map(|word| word.load(Relaxed));
        match (head, self.status.problem.load(Relaxed)) {
            (_, Status::OUT_OF_BOUNDS) => "a one-sided call".into(),
            (NONE, _) => "wait_until".into(),
            _ => Site { call: Signature([head, 0, 0]).kind().into(), sequence: Some(number) },
        }
    }

    fn reported(&self) -> Cause {
        let (rank, [peer, a, b, c, d, w, x, y, z]) =
            (self.group.rank(), self.status.details.each_ref().map(|word| word.load(Relaxed)));
        let aborted = |reason: &str| Cause::Aborted { rank, reason: reason.into() };
        match self.status.problem.load(Relaxed) {
            Status::TIMEOUT => {
                let awaited = Vec::from_iter(Some(peer as usize).filter(|&peer| peer < MAX_RANKS));
                Cause::Timeout { rank, after: self.group.timeout(), awaited }
            }
            Status::MISMATCH => Cause::mismatch(
                (rank, Signature(join_signature([a, b, c, d]))),
                (peer as usize, Signature(join_signature([w, x, y, z]))),
            ),
            Status::OUT_OF_BOUNDS => aborted(
                "a kernel gave an offset, count, rank or address outside its symmetric array",
            ),
            _ => {
                // That peer's own watchdog is about to say why.
                thread::sleep(5 * TICK);
                aborted("a peer's kernel gave up")
            }
        }
    }
}
