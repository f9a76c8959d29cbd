//! When start-up stops waiting.

use std::time::{Duration, Instant};

use super::Identity;
use symcoll_core::{Error, RankList, Result, Settings, log};

/// The longest time between two checks.
pub const TICK: Duration = Duration::from_millis(10);

/// The clock of one rank's start-up.
pub struct Deadline<'a> {
    identity: &'a Identity,
    settings: &'a Settings,
    started: Instant,
    next_probe: Duration,
    has_warned: bool,
    /// Whether rank 0 has heard of this rank. It knows who is missing, so it gets time to say.
    pub is_linked: bool,
}

impl<'a> Deadline<'a> {
    /// Starts the clock.
    pub fn new(identity: &'a Identity, settings: &'a Settings) -> Self {
        let (started, next_probe) = (Instant::now(), Duration::ZERO);
        Self { identity, settings, started, next_probe, has_warned: false, is_linked: false }
    }

    /// Sleeps between two attempts, briefly at first.
    pub fn pause(&self) {
        std::thread::sleep((self.started.elapsed() / 8).min(TICK));
    }

    /// The checks of a wait for ranks that have no link yet, whose death would close no socket.
    pub fn check_unlinked(&mut self, awaited: &[usize]) -> Result<()> {
        if self.started.elapsed() >= self.next_probe {
            if let Some(&rank) = awaited.iter().find(|&&rank| self.identity.has_exited(rank)) {
                return Err(Error::Startup(format!("rank {rank} exited before start-up ended")));
            }
            self.next_probe = self.started.elapsed() + TICK;
        }
        self.check(awaited)
    }

    /// Ends a wait that has been interrupted or has lasted too long.
    pub fn check(&mut self, awaited: &[usize]) -> Result<()> {
        let (rank, waited) = (self.identity.rank(), self.started.elapsed());
        let awaited = RankList(awaited);
        if (self.settings.interrupted)() {
            return Err(Error::Startup(format!("rank {rank} was interrupted")));
        }
        if waited > self.settings.timeout.saturating_add(Duration::from_secs(self.is_linked.into()))
        {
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
