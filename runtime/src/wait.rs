//! Every wait: it spins, then yields, then sleeps, and ends when it cannot or must not go on.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use symcoll_core::{Cause, Halted, RankList, Unmet, log};

use crate::Doorbell;
use crate::Member;
use crate::{CallSite, Group};

/// How long a wait yields before it sleeps.
const YIELDING: Duration = Duration::from_millis(1);
/// The longest sleep, and so the time between checks on the peers.
const NAP: Duration = Duration::from_millis(10);

/// What a wait needs to know once it is slow.
pub trait WaitContext {
    /// The call that is waiting.
    fn site(&self) -> CallSite;

    /// The bell that rings when it is worth looking again.
    fn doorbell(&self) -> &Doorbell;

    /// The ranks that have yet to act, or none if any rank might end the wait.
    fn awaited(&self) -> Vec<usize>;

    /// Why the wait cannot end, if it cannot.
    fn peer_error(&self) -> Option<Cause>;

    /// The element that it is waiting for, if it is a wait on a window.
    fn unmet(&self) -> Option<Unmet> {
        None
    }
}

impl Group {
    /// Repeats `look` until it finds something, or the team fails.
    #[inline(always)]
    pub fn wait_for<R, W: WaitContext>(
        &self,
        watch: impl FnOnce() -> W,
        mut look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        for _ in 0..=self.job.wait_policy.spins {
            if let Some(found) = look() {
                return Ok(found);
            }
            std::hint::spin_loop();
        }
        let mut found = None;
        self.wait_slow(&watch(), &mut || {
            found = look();
            found.is_some()
        })?;
        found.ok_or(Halted)
    }

    #[inline(never)]
    fn wait_slow(
        &self,
        watch: &dyn WaitContext,
        look: &mut dyn FnMut() -> bool,
    ) -> Result<(), Halted> {
        let mut clock = Clock::start();
        let wait_policy = &self.job.wait_policy;
        while clock.waited < YIELDING && wait_policy.may_yield(clock.last) {
            std::thread::yield_now();
            wait_policy.note_yield(clock.tick(), clock.last);
            if look() {
                return Ok(());
            }
            self.check()?;
        }
        let outcome =
            self.sleep_until(watch, look, clock, &|| self.check()).and_then(|peer_error| {
                peer_error.map_or(Ok(()), |cause| Err(self.fail(watch.site(), cause)))
            });
        if watch.site().sequence.is_some() {
            self.publish_wait(&[]);
        }
        outcome
    }

    /// Sleeps until `look` succeeds or `check` refuses, or returns what is in the way.
    pub(crate) fn sleep_until(
        &self,
        watch: &dyn WaitContext,
        look: &mut dyn FnMut() -> bool,
        mut clock: Clock,
        check: &dyn Fn() -> Result<(), Halted>,
    ) -> Result<Option<Cause>, Halted> {
        let settings = &self.job.settings;
        // A wait with no limit is a server's, and is not stuck.
        let mut should_warn =
            settings.log >= log::Level::Warn && self.timeout().as_micros() < u64::MAX.into();
        let (mut next_review, mut roll) =
            (NAP, self.remote().filter(|_| watch.site().sequence.is_some()));
        loop {
            let is_slow = clock.waited >= settings.warn_after.min(self.timeout()) / 2;
            roll.take_if(|_| is_slow).into_iter().for_each(|remote| remote.probe_peers());
            let mut peer_error = watch.peer_error();
            if clock.waited >= next_review {
                next_review = clock.waited + NAP;
                if watch.site().sequence.is_some() {
                    self.publish_wait(&watch.awaited());
                }
                peer_error = peer_error.or_else(|| self.check_timeout(watch, clock.waited));
            }
            // A peer may have done its part just before it left.
            if peer_error.is_some() {
                return Ok(peer_error.filter(|_| !look()));
            }
            if should_warn && clock.waited >= settings.warn_after {
                should_warn = false;
                self.warn(watch.site(), watch.awaited(), clock.waited);
            }
            let mut found = false;
            watch.doorbell().sleep(NAP, self.job.platform.oversubscribed, || {
                found = look();
                self.remote().filter(|_| !found).into_iter().for_each(|remote| remote.rest());
                found || check().is_err()
            });
            if found || look() {
                return Ok(None);
            }
            check()?;
            clock.tick();
        }
    }

    fn check_timeout(&self, watch: &dyn WaitContext, waited: Duration) -> Option<Cause> {
        let (rank, settings) = (self.rank(), &self.job.settings);
        // Unwinding from here would leave the caller's buffers on offer.
        if std::panic::catch_unwind(settings.interrupted).unwrap_or(true) {
            return Some(Cause::Interrupted { rank });
        }
        (waited >= self.timeout())
            .then(|| self.timed_out(watch.site(), watch.awaited(), watch.unmet()))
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

    /// Repeats `look`, which watches this rank's windows or pipes, until it finds something.
    /// `peer` is the one rank that can bring that about, if there is only one.
    #[inline(always)]
    pub fn wait_local<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        self.wait_on_window(call, peer, &|| None, look)
    }

    /// [`Self::wait_local`], where `unmet` describes the element that is awaited.
    #[inline(always)]
    pub fn wait_on_window<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        unmet: &dyn Fn() -> Option<Unmet>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let watch = || LocalWait { group: self, call, peer, unmet };
        if self.remote().is_some() {
            self.wait_polling_network(&watch(), look)
        } else {
            self.wait_for(watch, look)
        }
    }

    /// Repeats `look` until something has come from `rank`, or `peer_error` says that nothing will.
    pub fn wait_for_rank<R>(
        &self,
        site: CallSite,
        rank: usize,
        peer_error: &dyn Fn() -> Option<Cause>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        self.wait_polling_network(&RemoteWait { group: self, site, rank, peer_error }, look)
    }

    /// Looking at the network is a system call, so it spins fewer times.
    #[inline(never)]
    fn wait_polling_network<R>(
        &self,
        watch: &dyn WaitContext,
        mut look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let mut found = look();
        let is_missing = found.is_none();
        let mut is_found = || {
            self.progress();
            found = look();
            found.is_some()
        };
        if is_missing && !(0..self.job.wait_policy.spins / 4).any(|_| is_found()) {
            self.wait_slow(watch, &mut is_found)?;
        }
        found.ok_or(Halted)
    }

    /// Takes in whatever has come from other hosts.
    #[inline(always)]
    fn progress(&self) {
        if let Some(remote) = self.remote() {
            remote.progress();
        }
    }

    /// Tries `look` once, and fails if a rank has died or `peer` has left.
    #[inline]
    pub fn test_local<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        mut look: impl FnMut() -> Option<R>,
    ) -> Result<Option<R>, Halted> {
        if self.is_inherited() {
            return Err(Halted);
        }
        self.progress();
        if let Some(found) = look() {
            return Ok(Some(found));
        }
        match self.local_peer_error(peer) {
            Some(cause) if peer.is_some() || !matches!(cause, Cause::Left { .. }) => {
                look().map(Some).ok_or_else(|| self.fail(call.into(), cause))
            }
            _ => Ok(None),
        }
    }

    /// Why a wait for `peer`, or for any rank, cannot end, if it cannot.
    pub fn local_peer_error(&self, peer: Option<usize>) -> Option<Cause> {
        LocalWait { group: self, call: "", peer, unmet: &|| None }.peer_error()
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
            std::thread::sleep((waited / 8).min(NAP / 10));
            if waited > NAP && (self.job.settings.interrupted)() {
                self.fail(call.into(), Cause::Interrupted { rank: self.rank() });
            }
        }
    }

    /// Waits on a helper thread, with no deadline, until `is_done` or the team fails.
    pub fn idle_local(&self, mut is_done: impl FnMut() -> bool) {
        let mut is_over = || self.check().is_err() || is_done();
        while !is_over()
            && !self.doorbell(self.local_rank).sleep(
                NAP,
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
        let step = (now - std::mem::replace(&mut self.last, now)).min(20 * NAP);
        self.waited += step;
        step
    }
}

struct LocalWait<'a> {
    group: &'a Group,
    call: &'static str,
    peer: Option<usize>,
    unmet: &'a dyn Fn() -> Option<Unmet>,
}

impl WaitContext for LocalWait<'_> {
    fn unmet(&self) -> Option<Unmet> {
        (self.unmet)()
    }
    fn site(&self) -> CallSite {
        self.call.into()
    }

    fn doorbell(&self) -> &Doorbell {
        self.group.doorbell(self.group.local_rank)
    }

    fn awaited(&self) -> Vec<usize> {
        self.peer.into_iter().collect()
    }

    /// With no one peer to watch, any end is fatal but a close, unless nobody else remains.
    fn peer_error(&self) -> Option<Cause> {
        let group = self.group;
        if let Some(peer) = self.peer {
            return group.exit_cause(peer, Member::LEFT);
        }
        let mut left = Vec::new();
        for peer in (0..group.size()).filter(|&peer| peer != group.rank()) {
            match group.exit_cause(peer, Member::LEFT) {
                Some(Cause::Left { .. }) if group.is_unclosed(peer) => {
                    return Some(Cause::Unclosed { rank: peer });
                }
                Some(Cause::Left { .. }) => left.push(peer),
                Some(death) => return Some(death),
                None => {}
            }
        }
        (!left.is_empty() && left.len() + 1 == group.size()).then_some(Cause::Left { ranks: left })
    }
}

struct RemoteWait<'a> {
    group: &'a Group,
    site: CallSite,
    rank: usize,
    peer_error: &'a dyn Fn() -> Option<Cause>,
}

impl WaitContext for RemoteWait<'_> {
    fn site(&self) -> CallSite {
        self.site
    }

    fn doorbell(&self) -> &Doorbell {
        self.group.doorbell(self.group.local_rank)
    }

    fn awaited(&self) -> Vec<usize> {
        vec![self.rank]
    }

    fn peer_error(&self) -> Option<Cause> {
        (self.peer_error)()
    }
}
