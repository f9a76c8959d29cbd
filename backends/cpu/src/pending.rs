//! Waiting for peers to reach a stage of a call, and checking that it is the same call.

use std::ops::Range;

use symcoll_core::executor::{POSTED, Stage};
use symcoll_core::{Cause, Halted, Signature};

use symcoll_runtime::{CallSite, Doorbell, Member, WaitContext};

use crate::memory::TeamMemory;
use crate::protocol::Entry;

/// The ranks that have yet to reach a stage of a call.
#[derive(Clone)]
pub(crate) struct PendingPeers<'a> {
    pub team: &'a TeamMemory,
    pub call: u64,
    pub signature: Signature,
    pub ranks: Range<usize>,
    pub stage: Stage,
    /// Bytes of each eager buffer to fetch along with its entry.
    pub prefetch: usize,
}

impl PendingPeers<'_> {
    /// Compares this rank's calls after `agreed`, up to `last`, with every peer's.
    #[inline(never)]
    pub fn compare_calls(team: &TeamMemory, agreed: &mut u64, last: u64) -> Result<(), Halted> {
        for call in *agreed + 1..=last {
            let signature = team.entry(team.group.local_rank(), call).signature();
            let ranks = 0..team.group.local_size();
            PendingPeers { team, call, signature, ranks, stage: POSTED, prefetch: 0 }.wait()?;
            *agreed = call;
        }
        Ok(())
    }
    /// Waits until there are none, and checks that each rank is making the same call.
    #[inline(always)]
    pub fn wait(&self) -> Result<(), Halted> {
        for rank in self.ranks.clone().filter(|&rank| rank != self.team.group.local_rank()) {
            let entry = self.team.entry(rank, self.call);
            let poll = || self.has_arrived(rank).then_some(());
            self.team.group.wait_for(|| self.clone(), poll)?;
            self.compare(rank, entry)?;
        }
        Ok(())
    }

    /// Polls `rank`. It prefetches the start of the eager buffer too, so that the data arrives with
    /// the signal and not one cache miss after it.
    #[inline(always)]
    pub fn has_arrived(&self, rank: usize) -> bool {
        let (memory, entry) = (self.team.of(rank), self.team.layout.entry(self.call));
        let stage = memory.get::<Entry>(entry).stage(self.call);
        for line in (0..self.prefetch).step_by(64) {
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
        self.team.group.fail(self.site(), self.mismatch(rank))
    }

    fn mismatch(&self, rank: usize) -> Cause {
        let theirs = self.team.entry(rank, self.call).signature();
        Cause::mismatch(
            (self.team.group.rank(), self.signature),
            (self.team.group.rank_of_local(rank), theirs),
        )
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        self.ranks.clone().filter(|&rank| {
            rank != self.team.group.local_rank()
                && self.team.entry(rank, self.call).stage(self.call) < self.stage
        })
    }
}

impl WaitContext for PendingPeers<'_> {
    fn site(&self) -> CallSite {
        // A collective across hosts makes several calls within each host, so the network has its
        // number.
        let number = self.team.group.remote().map_or(self.call, |remote| remote.call());
        CallSite { call: self.signature.kind().into(), sequence: Some(number) }
    }

    fn doorbell(&self) -> &Doorbell {
        &self.team.member(self.iter().next().unwrap_or(self.team.group.local_rank())).doorbell
    }

    fn awaited(&self) -> Vec<usize> {
        self.iter().map(|local_rank| self.team.group.rank_of_local(local_rank)).collect()
    }

    /// Ranks that disagree may be waiting for different peers, so this compares every rank's
    /// signature.
    fn peer_error(&self) -> Option<Cause> {
        let differs = |&rank: &usize| {
            let entry = self.team.entry(rank, self.call);
            entry.stage(self.call) >= POSTED && !entry.agrees(self.signature)
        };
        if let Some(rank) = (0..self.team.group.local_size()).find(differs) {
            return Some(self.mismatch(rank));
        }
        self.iter().find_map(|rank| {
            let exit_cause =
                self.team.group.exit_cause(self.team.group.rank_of_local(rank), Member::RETIRED)?;
            // The peer may have signalled just before it went.
            (self.team.entry(rank, self.call).stage(self.call) < self.stage).then_some(exit_cause)
        })
    }
}
