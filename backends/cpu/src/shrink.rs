//! How the survivors of a failed team agree on a new one, without using the old one's ring.
//!
//! Each member's `successor` word changes once: it writes the offset of its part of the new team,
//! or a peer writes that it is evicted. The members whose words hold offsets are the new team, and
//! every one of them reads the same words.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use symcoll_core::{Cause, Error, Failure, Result};

use crate::control::Member;
use crate::protocol::Doorbell;
use crate::waiting::{Clock, Watch};
use crate::{Group, Site};

impl Group {
    /// The team of the members that call this, rather than die, leave or outlast the timeout.
    pub fn shrink(&self) -> Result<Arc<Self>> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        let rank = self.rank();
        // Peers that are in some other call must come out of it.
        let absence = (0..self.size()).find_map(|peer| self.absence(peer, Member::RETIRED));
        let aborted = Cause::Aborted { rank, reason: "it is shrinking the team".into() };
        self.fail("shrink".into(), absence.unwrap_or(aborted));

        // The number of survivors is not known yet, and the layout's size does not grow evenly.
        let sizes = (1..=self.size()).map(|size| (crate::control::Layout::new(size).bytes, size));
        let reservation = self.job.reserve_team(sizes.max().map_or(1, |(_, size)| size))?;
        let member = self.member(rank);
        if member
            .successor
            .compare_exchange(0, reservation.offset() as u64, SeqCst, SeqCst)
            .is_err()
        {
            reservation.cancel();
            return Err(Error::Invalid(format!(
                "shrink: team \"{}\" has shrunk without this call",
                self.name()
            )));
        }
        member.doorbell.ring();

        let undecided = Undecided(self);
        let mut look = || undecided.evict(|peer| self.absence(peer, Member::RETIRED).is_some());
        match self.sleep_until(&undecided, &mut look, Clock::start(), &|| Ok(())) {
            Ok(Some(cause @ Cause::Interrupted { .. })) => {
                let (call, team) = ("shrink".into(), self.name().into());
                return Err(Error::Team(Box::new(Failure { call, sequence: None, team, cause })));
            }
            _ => undecided.evict(|_| true),
        };

        let offset = |peer| {
            Some(self.member(peer).successor.load(SeqCst)).filter(|&at| at != Member::EVICTED)
        };
        let part = |peer| Some((self.job_rank(peer), offset(peer)? as usize));
        let parts = Vec::from_iter((0..self.size()).filter_map(part));
        let new_rank = (0..rank).filter_map(offset).count();
        let name = format!("{}/shrunk", self.name());
        Ok(Self::new(Arc::clone(&self.job), reservation.into_block(&parts)?, new_rank, name))
    }
}

/// The members whose words are still zero.
struct Undecided<'a>(&'a Group);

impl Undecided<'_> {
    /// Evicts those that `is_lost`, and says whether all are decided.
    fn evict(&self, is_lost: impl Fn(usize) -> bool) -> bool {
        for peer in self.awaited().into_iter().filter(|&peer| is_lost(peer)) {
            let _ =
                self.0.member(peer).successor.compare_exchange(0, Member::EVICTED, SeqCst, SeqCst);
        }
        self.awaited().is_empty()
    }
}

impl Watch for Undecided<'_> {
    fn site(&self) -> Site {
        "shrink".into()
    }

    fn doorbell(&self) -> &Doorbell {
        &self.0.member(self.awaited().first().copied().unwrap_or(0)).doorbell
    }

    fn awaited(&self) -> Vec<usize> {
        (0..self.0.size()).filter(|&peer| self.0.member(peer).successor.load(SeqCst) == 0).collect()
    }

    fn obstacle(&self) -> Option<Cause> {
        None
    }
}
