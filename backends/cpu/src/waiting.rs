//! Every wait: it spins, then yields, then sleeps, and ends when it cannot or must not go on.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use symcoll_core::{Cause, Halted, RankList, Unmet, log};

use crate::control::Member;
use crate::protocol::Doorbell;
use crate::{Abroad, Group, Site};

/// How long a wait yields before it sleeps.
const YIELDING: Duration = Duration::from_millis(1);
/// The longest sleep, and so the time between checks on the peers.
const NAP: Duration = Duration::from_millis(10);

/// What a wait needs to know once it is slow.
pub trait Watch {
    fn site(&self) -> Site;

    /// The bell that rings when it is worth looking again.
    fn doorbell(&self) -> &Doorbell;

    /// The ranks that have yet to act, or none if any rank might end the wait.
    fn awaited(&self) -> Vec<usize>;

    /// Why the wait cannot end, if it cannot.
    fn obstacle(&self) -> Option<Cause>;

    /// The element that it is waiting for, if it is a wait on a window.
    fn unmet(&self) -> Option<Unmet> {
        None
    }
}

impl Group {
    /// Repeats `look` until it finds something, or the team fails.
    #[inline(always)]
    pub(crate) fn wait_for<R, W: Watch>(
        &self,
        watch: impl FnOnce() -> W,
        mut look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        for _ in 0..=self.job.manners.spins {
            if let Some(found) = look() {
                return Ok(found);
            }
            std::hint::spin_loop();
        }
        let mut found = None;
        self.linger(&watch(), &mut || {
            found = look();
            found.is_some()
        })?;
        found.ok_or(Halted)
    }

    #[inline(never)]
    fn linger(&self, watch: &dyn Watch, look: &mut dyn FnMut() -> bool) -> Result<(), Halted> {
        let mut clock = Clock::start();
        let manners = &self.job.manners;
        while clock.waited < YIELDING && manners.may_yield(clock.last) {
            std::thread::yield_now();
            manners.note_yield(clock.tick(), clock.last);
            if look() {
                return Ok(());
            }
            self.check()?;
        }
        let outcome = self.sleep_until(watch, look, clock, &|| self.check()).and_then(|obstacle| {
            obstacle.map_or(Ok(()), |cause| Err(self.fail(watch.site(), cause)))
        });
        if watch.site().sequence.is_some() {
            self.publish_wait(&[]);
        }
        outcome
    }

    /// Sleeps until `look` succeeds or `check` refuses, or returns what is in the way.
    pub(crate) fn sleep_until(
        &self,
        watch: &dyn Watch,
        look: &mut dyn FnMut() -> bool,
        mut clock: Clock,
        check: &dyn Fn() -> Result<(), Halted>,
    ) -> Result<Option<Cause>, Halted> {
        let settings = &self.job.settings;
        // A wait with no limit is a server's, and is not stuck.
        let mut should_warn =
            settings.log >= log::Level::Warn && self.timeout().as_micros() < u64::MAX.into();
        let (mut next_review, mut roll) =
            (NAP, self.abroad().filter(|_| watch.site().sequence.is_some()));
        loop {
            let is_slow = clock.waited >= settings.warn_after.min(self.timeout()) / 2;
            roll.take_if(|_| is_slow).into_iter().for_each(|abroad| abroad.call_roll(self));
            let mut obstacle = watch.obstacle();
            if clock.waited >= next_review {
                next_review = clock.waited + NAP;
                if watch.site().sequence.is_some() {
                    self.publish_wait(&watch.awaited());
                }
                obstacle = obstacle.or_else(|| self.impatience(watch, clock.waited));
            }
            // A peer may have done its part just before it left.
            if obstacle.is_some() {
                return Ok(obstacle.filter(|_| !look()));
            }
            if should_warn && clock.waited >= settings.warn_after {
                should_warn = false;
                self.warn(watch.site(), watch.awaited(), clock.waited);
            }
            let mut found = false;
            watch.doorbell().sleep(NAP, self.job.platform.crowded, || {
                found = look();
                self.abroad().filter(|_| !found).into_iter().for_each(Abroad::rest);
                found || check().is_err()
            });
            if found || look() {
                return Ok(None);
            }
            check()?;
            clock.tick();
        }
    }

    fn impatience(&self, watch: &dyn Watch, waited: Duration) -> Option<Cause> {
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
        site @ Site { call, sequence }: Site,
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
    pub fn wait_at_home<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        self.wait_on_window(call, peer, &|| None, look)
    }

    /// [`Self::wait_at_home`], where `unmet` describes the element that is awaited.
    #[inline(always)]
    pub(crate) fn wait_on_window<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        unmet: &dyn Fn() -> Option<Unmet>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let watch = || AtHome { group: self, call, peer, unmet };
        if self.abroad().is_some() {
            self.wait_abroad(&watch(), look)
        } else {
            self.wait_for(watch, look)
        }
    }

    /// Repeats `look` until something has come from `rank`, or `obstacle` says that nothing will.
    pub fn wait_for_rank<R>(
        &self,
        site: Site,
        rank: usize,
        obstacle: &dyn Fn() -> Option<Cause>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        self.wait_abroad(&Afar { group: self, site, rank, obstacle }, look)
    }

    /// Looking at the network is a system call, so it spins fewer times.
    #[inline(never)]
    fn wait_abroad<R>(
        &self,
        watch: &dyn Watch,
        mut look: impl FnMut() -> Option<R>,
    ) -> Result<R, Halted> {
        let mut found = look();
        let is_missing = found.is_none();
        let mut is_found = || {
            self.progress();
            found = look();
            found.is_some()
        };
        if is_missing && !(0..self.job.manners.spins / 4).any(|_| is_found()) {
            self.linger(watch, &mut is_found)?;
        }
        found.ok_or(Halted)
    }

    /// Takes in whatever has come from other hosts.
    #[inline(always)]
    fn progress(&self) {
        if let Some(abroad) = self.abroad() {
            abroad.progress();
        }
    }

    /// Tries `look` once, and fails if a rank has died or `peer` has left.
    #[inline]
    pub fn test_at_home<R>(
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
        match self.obstacle_at_home(peer) {
            Some(cause) if peer.is_some() || !matches!(cause, Cause::Left { .. }) => {
                look().map(Some).ok_or_else(|| self.fail(call.into(), cause))
            }
            _ => Ok(None),
        }
    }

    /// Why a wait for `peer`, or for any rank, cannot end, if it cannot.
    pub fn obstacle_at_home(&self, peer: Option<usize>) -> Option<Cause> {
        AtHome { group: self, call: "", peer, unmet: &|| None }.obstacle()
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
    pub fn idle_at_home(&self, mut is_done: impl FnMut() -> bool) {
        let mut is_over = || self.check().is_err() || is_done();
        while !is_over()
            && !self.doorbell(self.seat).sleep(NAP, self.job.platform.crowded, &mut is_over)
        {
        }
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

struct AtHome<'a> {
    group: &'a Group,
    call: &'static str,
    peer: Option<usize>,
    unmet: &'a dyn Fn() -> Option<Unmet>,
}

impl Watch for AtHome<'_> {
    fn unmet(&self) -> Option<Unmet> {
        (self.unmet)()
    }
    fn site(&self) -> Site {
        self.call.into()
    }

    fn doorbell(&self) -> &Doorbell {
        self.group.doorbell(self.group.seat)
    }

    fn awaited(&self) -> Vec<usize> {
        self.peer.into_iter().collect()
    }

    /// With no one peer to watch, any end is fatal but a close, unless nobody else remains.
    fn obstacle(&self) -> Option<Cause> {
        let group = self.group;
        if let Some(peer) = self.peer {
            return group.absence(peer, Member::LEFT);
        }
        let mut left = Vec::new();
        for peer in (0..group.size()).filter(|&peer| peer != group.rank()) {
            match group.absence(peer, Member::LEFT) {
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

struct Afar<'a> {
    group: &'a Group,
    site: Site,
    rank: usize,
    obstacle: &'a dyn Fn() -> Option<Cause>,
}

impl Watch for Afar<'_> {
    fn site(&self) -> Site {
        self.site
    }

    fn doorbell(&self) -> &Doorbell {
        self.group.doorbell(self.group.seat)
    }

    fn awaited(&self) -> Vec<usize> {
        vec![self.rank]
    }

    fn obstacle(&self) -> Option<Cause> {
        (self.obstacle)()
    }
}
