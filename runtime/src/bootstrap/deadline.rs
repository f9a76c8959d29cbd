//! The timeout, the interrupt check and the warning that apply to every wait during start-up.

use std::time::{Duration, Instant};

use super::Identity;
use symcoll_core::{Error, RankList, Result, Settings, log};

/// The longest that a wait blocks between two checks of its deadline.
pub const TICK: Duration = Duration::from_millis(10);

/// Times one rank's start-up as a whole.
pub struct Deadline<'a> {
    identity: &'a Identity,
    settings: &'a Settings,
    started: Instant,
    next_probe: Duration,
    has_warned: bool,
    /// Added to the timeout. A connected rank outwaits the root, whose error names the missing ranks.
    pub(super) grace: Duration,
}

impl<'a> Deadline<'a> {
    /// Starts the clock.
    pub fn new(identity: &'a Identity, settings: &'a Settings) -> Self {
        let (started, next_probe, grace) = (Instant::now(), Duration::ZERO, Duration::ZERO);
        Self { identity, settings, started, next_probe, has_warned: false, grace }
    }

    /// Sleeps between two attempts, briefly at first.
    pub fn pause(&self) {
        std::thread::sleep((self.started.elapsed() / 8).min(TICK));
    }

    /// [`Self::check`] for ranks that have not connected. Their exit closes no socket, so this also
    /// looks for their tombstones.
    pub fn check_unconnected(&mut self, awaited: &[usize]) -> Result<()> {
        if self.started.elapsed() >= self.next_probe {
            if let Some(&rank) = awaited.iter().find(|&&rank| self.identity.has_exited(rank)) {
                return Err(Error::Startup(format!("rank {rank} exited before start-up ended")));
            }
            self.next_probe = self.started.elapsed() + TICK;
        }
        self.check(awaited)
    }

    /// Fails if the wait for `awaited` was interrupted or has timed out. Warns once if it is slow.
    pub fn check(&mut self, awaited: &[usize]) -> Result<()> {
        let (rank, waited) = (self.identity.rank(), self.started.elapsed());
        let awaited = RankList(awaited);
        if (self.settings.interrupted)() {
            return Err(Error::Startup(format!("rank {rank} was interrupted")));
        }
        if waited > self.settings.timeout.saturating_add(self.grace) {
            return Err(Error::Startup(format!(
                "rank {rank} gave up after waiting {waited:.1?} for {awaited} \
                 (the timeout is set by {})",
                self.settings.timeout().source
            )));
        }
        let is_due = waited > self.settings.warn_after && self.settings.log >= log::Level::Warn;
        if is_due && !std::mem::replace(&mut self.has_warned, true) {
            log::line(rank, format_args!("start-up has waited {waited:.1?} for {awaited}"));
        }
        Ok(())
    }
}
