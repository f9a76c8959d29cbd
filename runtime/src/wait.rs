//! How every wait works: it spins, then yields, then sleeps. While it sleeps it checks for dead
//! peers, mismatches, interrupts and the timeout.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use symcoll_core::{Cause, Halted, RankList, Unmet, log};

use crate::Doorbell;
use crate::Member;
use crate::{CallSite, Group};

/// How long a wait yields before it sleeps.
const YIELDING: Duration = Duration::from_millis(1);
/// The longest sleep, and so the time between checks on the peers.
const MAX_SLEEP: Duration = Duration::from_millis(10);

/// What a wait needs to know once it has stopped spinning.
pub trait WaitContext {
    /// The call that is waiting.
    fn site(&self) -> CallSite;

    /// The doorbell that rings when it is worth polling again.
    fn doorbell(&self) -> &Doorbell;

    /// The ranks that have yet to act, or none if any rank might end the wait.
    fn awaited(&self) -> Vec<usize>;

    /// The error of a peer that keeps the wait from ever ending, if there is one.
    fn peer_error(&self) -> Option<Cause>;

    /// The element that it is waiting for, if it is a wait on a window.
    fn unmet(&self) -> Option<Unmet> {
        None
    }
}

impl Group {
    /// Repeats `poll` until it finds something, or the team fails.
    #[inline(always)]
    pub fn wait_for<R, W: WaitContext>(
        &self,
        context: impl FnOnce() -> W,
        mut poll: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        for _ in 0..=self.job.wait_policy.spins {
            if let Some(found) = poll() {
                return Ok(found);
            }
            std::hint::spin_loop();
        }
        let mut found = None;
        self.wait_slow(&context(), &mut || {
            found = poll();
            found.is_some()
        })?;
        found.ok_or(Halted)
    }

    #[inline(never)]
    fn wait_slow(
        &self,
        context: &dyn WaitContext,
        poll: &mut dyn FnMut() -> bool,
    ) -> Result<(), Halted> {
        let mut clock = Clock::start();
        let wait_policy = &self.job.wait_policy;
        while clock.waited < YIELDING && wait_policy.may_yield(clock.last) {
            std::thread::yield_now();
            wait_policy.note_yield(clock.tick(), clock.last);
            if poll() {
                return Ok(());
            }
            self.check()?;
        }
        let outcome =
            self.sleep_until(context, poll, clock, &|| self.check()).and_then(|peer_error| {
                peer_error.map_or(Ok(()), |cause| Err(self.fail(context.site(), cause)))
            });
        if context.site().sequence.is_some() {
            self.publish_wait(&[]);
        }
        outcome
    }

    /// Sleeps until `poll` succeeds or `check` fails. If the wait cannot or must not go on, it
    /// returns the cause.
    pub(crate) fn sleep_until(
        &self,
        context: &dyn WaitContext,
        poll: &mut dyn FnMut() -> bool,
        mut clock: Clock,
        check: &dyn Fn() -> Result<(), Halted>,
    ) -> Result<Option<Cause>, Halted> {
        let settings = &self.job.settings;
        // A wait with no timeout is a server's, and a long one is normal.
        let mut should_warn = settings.log >= log::Level::Warn && self.timeout() < Duration::MAX;
        let (mut next_review, mut probe) =
            (MAX_SLEEP, self.remote().filter(|_| context.site().sequence.is_some()));
        loop {
            let is_slow = clock.waited >= settings.warn_after.min(self.timeout()) / 2;
            probe.take_if(|_| is_slow).into_iter().for_each(|remote| remote.probe_peers());
            let mut peer_error = context.peer_error();
            if clock.waited >= next_review {
                next_review = clock.waited + MAX_SLEEP;
                if context.site().sequence.is_some() {
                    self.publish_wait(&context.awaited());
                }
                peer_error = peer_error.or_else(|| self.check_timeout(context, clock.waited));
            }
            // A peer may have signalled just before it left.
            if peer_error.is_some() {
                return Ok(peer_error.filter(|_| !poll()));
            }
            if should_warn && clock.waited >= settings.warn_after {
                should_warn = false;
                self.warn(context.site(), context.awaited(), clock.waited);
            }
            let mut found = false;
            context.doorbell().sleep(MAX_SLEEP, self.job.platform.oversubscribed, || {
                found = poll();
                self.remote().filter(|_| !found).into_iter().for_each(|remote| remote.rest());
                found || check().is_err()
            });
            if found || poll() {
                return Ok(None);
            }
            check()?;
            clock.tick();
        }
    }

    fn check_timeout(&self, context: &dyn WaitContext, waited: Duration) -> Option<Cause> {
        let (rank, settings) = (self.rank(), &self.job.settings);
        // A panic must not unwind from here, while peers may still be writing the caller's buffers.
        if std::panic::catch_unwind(settings.interrupted).unwrap_or(true) {
            return Some(Cause::Interrupted { rank });
        }
        (waited >= self.timeout())
            .then(|| self.timed_out(context.site(), context.awaited(), context.unmet()))
    }

    pub(crate) fn warn(
        &self,
        site @ CallSite { call, sequence }: CallSite,
        awaited: Vec<usize>,
        waited: Duration,
    ) {
        let awaited = &self.late_ranks(site, awaited);
        let number = sequence.map(|number| format!(" #{number}")).unwrap_or_default();
        let (team, awaited) = (self.name(), RankList(awaited));
        log::line(
            self.job.world_rank,
            format_args!("{call}{number} on team \"{team}\" has waited {waited:.1?} for {awaited}"),
        );
    }

    /// Repeats `poll`, which watches this rank's windows or FIFOs, until it finds something. `peer`
    /// is the one rank that can bring that about, if there is only one.
    #[inline(always)]
    pub fn wait_local<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        poll: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        self.wait_on_window(call, peer, &|| None, poll)
    }

    /// [`Self::wait_local`], where `unmet` describes the element that is awaited.
    #[inline(always)]
    pub fn wait_on_window<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        unmet: &dyn Fn() -> Option<Unmet>,
        poll: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let peer_error = &|| self.local_peer_error(peer);
        let context = || Wait { group: self, site: call.into(), peer, peer_error, unmet };
        if self.remote().is_some() {
            self.wait_polling_network(&context(), poll)
        } else {
            self.wait_for(context, poll)
        }
    }

    /// Repeats `poll` until something has arrived from `rank`, or `peer_error` says that nothing
    /// will.
    pub fn wait_for_rank<R>(
        &self,
        site: CallSite,
        rank: usize,
        peer_error: &dyn Fn() -> Option<Cause>,
        poll: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let context = Wait { group: self, site, peer: Some(rank), peer_error, unmet: &|| None };
        self.wait_polling_network(&context, poll)
    }

    /// Polling the network is a system call, so this spins fewer times.
    #[inline(never)]
    fn wait_polling_network<R>(
        &self,
        context: &dyn WaitContext,
        mut poll: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let mut found = poll();
        let is_missing = found.is_none();
        let mut is_found = || {
            self.progress();
            found = poll();
            found.is_some()
        };
        if is_missing && !(0..self.job.wait_policy.spins / 4).any(|_| is_found()) {
            self.wait_slow(context, &mut is_found)?;
        }
        found.ok_or(Halted)
    }

    /// Polls the network.
    #[inline(always)]
    fn progress(&self) {
        if let Some(remote) = self.remote() {
            remote.progress();
        }
    }

    /// Tries `poll` once, and fails if a rank has died or `peer` has left.
    #[inline]
    pub fn test_local<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        mut poll: impl FnMut() -> Option<R>,
    ) -> Result<Option<R>, Halted> {
        if self.is_inherited() {
            return Err(Halted);
        }
        self.progress();
        if let Some(found) = poll() {
            return Ok(Some(found));
        }
        match self.local_peer_error(peer) {
            Some(cause) if peer.is_some() || !matches!(cause, Cause::Left { .. }) => {
                poll().map(Some).ok_or_else(|| self.fail(call.into(), cause))
            }
            _ => Ok(None),
        }
    }

    /// Why a wait for `peer`, or for any rank, cannot end, if it cannot.
    pub fn local_peer_error(&self, peer: Option<usize>) -> Option<Cause> {
        if let Some(peer) = peer {
            return self.exit_cause(peer, Member::LEFT);
        }
        // A wait for any rank fails when one ends without closing, or when all the others have left.
        let mut left = Vec::new();
        for rank in (0..self.size()).filter(|&rank| rank != self.rank()) {
            match self.exit_cause(rank, Member::LEFT) {
                Some(Cause::Left { .. }) if self.is_unclosed(rank) => {
                    return Some(Cause::Unclosed { rank });
                }
                Some(Cause::Left { .. }) => left.push(rank),
                Some(death) => return Some(death),
                None => {}
            }
        }
        (!left.is_empty() && left.len() + 1 == self.size()).then_some(Cause::Left { ranks: left })
    }

    /// Locks a mutex whose holder may be in a long wait on this team. An interrupt fails the team,
    /// which ends that wait.
    pub fn lock<'a, T>(&self, call: &'static str, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
        let mut started = None;
        loop {
            match mutex.try_lock() {
                Ok(guard) => return guard,
                Err(TryLockError::Poisoned(guard)) => return guard.into_inner(),
                Err(TryLockError::WouldBlock) => {}
            }
            let waited = started.get_or_insert_with(Instant::now).elapsed();
            std::thread::sleep((waited / 8).min(MAX_SLEEP / 10));
            if waited > MAX_SLEEP && (self.job.settings.interrupted)() {
                self.fail(call.into(), Cause::Interrupted { rank: self.rank() });
            }
        }
    }

    /// Waits on a progress thread, with no timeout, until `is_done` or the team fails.
    pub fn idle_local(&self, mut is_done: impl FnMut() -> bool) {
        let mut is_over = || self.check().is_err() || is_done();
        while !is_over()
            && !self.doorbell(self.local_rank).sleep(
                MAX_SLEEP,
                self.job.platform.oversubscribed,
                &mut is_over,
            )
        {}
    }
}

/// Time spent waiting, less any time for which this process was stopped.
pub struct Clock {
    last: Instant,
    pub waited: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self { last: Instant::now(), waited: Duration::ZERO }
    }

    pub fn tick(&mut self) -> Duration {
        let now = Instant::now();
        let step = (now - std::mem::replace(&mut self.last, now)).min(20 * MAX_SLEEP);
        self.waited += step;
        step
    }
}

/// A wait for a change to this rank's windows, FIFOs or messages.
struct Wait<'a> {
    group: &'a Group,
    site: CallSite,
    peer: Option<usize>,
    peer_error: &'a dyn Fn() -> Option<Cause>,
    unmet: &'a dyn Fn() -> Option<Unmet>,
}

impl WaitContext for Wait<'_> {
    fn site(&self) -> CallSite {
        self.site
    }

    fn doorbell(&self) -> &Doorbell {
        self.group.doorbell(self.group.local_rank)
    }

    fn awaited(&self) -> Vec<usize> {
        self.peer.into_iter().collect()
    }

    fn peer_error(&self) -> Option<Cause> {
        (self.peer_error)()
    }

    fn unmet(&self) -> Option<Unmet> {
        (self.unmet)()
    }
}
