//! Waiting for peers to reach a stage of a call, and checking that it is the same call.

use std::ops::Range;

use symcoll_core::steps::{POSTED, Stage};
use symcoll_core::{Cause, Halted, Signature};

use crate::control::Member;
use crate::protocol::{Doorbell, Entry};
use crate::waiting::Watch;
use crate::{Group, Site};

/// The ranks that have yet to reach a stage of a call.
#[derive(Clone)]
pub(crate) struct Stragglers<'a> {
    pub group: &'a Group,
    pub call: u64,
    pub signature: Signature,
    pub ranks: Range<usize>,
    pub stage: Stage,
    /// Bytes of each packet to fetch along with its entry.
    pub peek: usize,
}

impl Stragglers<'_> {
    /// Waits until there are none, and checks that each rank is making the same call.
    #[inline(always)]
    pub fn wait(&self) -> Result<(), Halted> {
        for rank in self.ranks.clone().filter(|&rank| rank != self.group.seat) {
            let entry = self.group.entry(rank, self.call);
            let look = || self.has_arrived(rank).then_some(());
            self.group.wait_for(|| self.clone(), look)?;
            self.compare(rank, entry)?;
        }
        Ok(())
    }

    /// Fetches the start of the packet too, so that it travels with the signal and not after it.
    #[inline(always)]
    pub fn has_arrived(&self, rank: usize) -> bool {
        let (memory, entry) = (self.group.block.region(rank), self.group.layout.entry(self.call));
        let stage = memory.get::<Entry>(entry).stage(self.call);
        for line in (0..self.peek).step_by(64) {
            memory.prefetch(entry + size_of::<Entry>() + line);
        }
        stage >= self.stage
    }

    #[inline(always)]
    pub fn compare(&self, rank: usize, entry: &Entry) -> Result<(), Halted> {
        if entry.agrees(self.signature) { Ok(()) } else { Err(self.clone().disagree(rank)) }
    }

    #[cold]
    fn disagree(self, rank: usize) -> Halted {
        self.group.fail(self.site(), self.mismatch(rank))
    }

    fn mismatch(&self, rank: usize) -> Cause {
        let theirs = self.group.entry(rank, self.call).signature();
        Cause::mismatch((self.group.rank(), self.signature), (self.group.rank_at(rank), theirs))
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        self.ranks.clone().filter(|&rank| {
            rank != self.group.seat
                && self.group.entry(rank, self.call).stage(self.call) < self.stage
        })
    }
}

impl Watch for Stragglers<'_> {
    fn site(&self) -> Site {
        // A collective across hosts makes several calls within each.
        let number = self.group.abroad().map_or(self.call, |abroad| abroad.call());
        Site { call: self.signature.kind().into(), sequence: Some(number) }
    }

    fn doorbell(&self) -> &Doorbell {
        &self.group.member(self.iter().next().unwrap_or(self.group.seat)).doorbell
    }

    fn awaited(&self) -> Vec<usize> {
        self.iter().map(|seat| self.group.rank_at(seat)).collect()
    }

    /// Ranks that disagree may be waiting for different things, so this compares them all.
    fn obstacle(&self) -> Option<Cause> {
        let differs = |&rank: &usize| {
            let entry = self.group.entry(rank, self.call);
            entry.stage(self.call) >= POSTED && !entry.agrees(self.signature)
        };
        if let Some(rank) = (0..self.group.seats()).find(differs) {
            return Some(self.mismatch(rank));
        }
        self.iter().find_map(|rank| {
            let absence = self.group.absence(self.group.rank_at(rank), Member::RETIRED)?;
            // It may have signalled between the two looks.
            (self.group.entry(rank, self.call).stage(self.call) < self.stage).then_some(absence)
        })
    }
}
