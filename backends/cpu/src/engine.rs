//! The order of a team's collectives: numbering them, comparing them, and bounding the run-ahead.
//!
//! Like the algorithms that it runs, it knows only this host: the ranks here are seats.

use std::ops::Range;
use std::sync::Arc;

use symcoll_core::pieces::Piece;
use symcoll_core::steps::{Buffers, Extents, POSTED, RUN_AHEAD, Stage};
use symcoll_core::{Cause, DType, Halted, Op, Signature};
use symcoll_kernels::Kernel;

use crate::control::Member;
use crate::memory::{Mover, Region};
use crate::protocol::{Doorbell, Entry, Offer};
use crate::waiting::Watch;
use crate::{Executor, Group, Site, Workbench};

/// The right to make one rank's collective calls on one team.
pub struct Engine {
    pub(crate) group: Arc<Group>,
    /// The number of the latest call.
    pub(crate) call: u64,
    /// Every peer has posted the calls up to this one, and with the same signatures.
    pub(crate) agreed: u64,
    pub(crate) mover: Mover,
    /// Each rank's offer in the latest direct call.
    pub(crate) offers: Vec<Offer>,
    /// The ranks that `each_arrival` has yet to handle.
    pub(crate) pending: Vec<usize>,
    /// Whether each pair of ranks has the other's slots.
    pub(crate) has_traded: bool,
    /// For collectives across hosts, from the first on.
    pub scratch: Option<Box<[u8]>>,
}

impl Engine {
    /// The engine of a new team. A rank makes only one for each.
    pub fn new(group: Arc<Group>) -> Self {
        let (size, call) = (group.seats(), group.job.settings.first_call.saturating_sub(1));
        let (offers, pending) = (Vec::with_capacity(size), Vec::with_capacity(size));
        Self {
            group,
            call,
            agreed: call,
            mover: Mover::new(size),
            offers,
            pending,
            has_traded: false,
            scratch: None,
        }
    }

    /// The team.
    #[inline(always)]
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// The number and the signature of the latest call.
    pub fn latest_call(&self) -> (u64, Signature) {
        (self.call, self.group.entry(self.group.seat, self.call).signature())
    }

    /// Makes one collective call, whose steps are those that `algorithm` takes.
    #[inline(always)]
    pub fn run<R>(
        &mut self,
        signature: Signature,
        reduction: Option<(DType, Op)>,
        buffers: (Buffers, &Extents),
        algorithm: impl FnOnce(&mut Executor) -> Result<R, Halted>,
    ) -> Result<R, Halted> {
        self.run_on(signature, reduction, Region::of(buffers), algorithm)
    }

    /// The memory of a collective across hosts, which reduces `dtype` by `op` if it reduces at all.
    pub fn workbench<'a>(
        &self,
        dtype: DType,
        op: Op,
        buffers: (Buffers<'a>, &Extents),
        scratch: &'a mut [u8],
    ) -> Workbench<'a> {
        Workbench::new(self.group.job.muscle.processor, (dtype, op), buffers, scratch)
    }

    /// [`Self::run`] for the part of such a collective that is within this host.
    pub fn run_part<R>(
        &mut self,
        signature: Signature,
        reduction: Option<(DType, Op)>,
        (bench, input, output): (&Workbench, Piece, Piece),
        algorithm: impl FnOnce(&mut Executor) -> Result<R, Halted>,
    ) -> Result<R, Halted> {
        self.run_on(signature, reduction, (bench.source(input), bench.target(output)), algorithm)
    }

    #[inline(always)]
    fn run_on<R>(
        &mut self,
        signature: Signature,
        reduction: Option<(DType, Op)>,
        (input, output): (Region, Region),
        algorithm: impl FnOnce(&mut Executor) -> Result<R, Halted>,
    ) -> Result<R, Halted> {
        self.group.check()?;
        if self.call - self.agreed >= RUN_AHEAD as u64 {
            self.catch_up()?;
        }
        self.call += 1;
        let kernel = reduction.map_or(Kernel::COPY, |(dtype, op)| Kernel::new(dtype, op));
        let mut executor = Executor::new(self, signature, kernel, input, output);
        let outcome = algorithm(&mut executor);
        executor.finish(outcome)
    }

    /// Waits until every peer has posted all of this rank's calls, and compares them.
    pub fn settle(&mut self) -> Result<(), Halted> {
        self.group.check()?;
        self.group.compare_calls(&mut self.agreed, self.call)?;
        self.group.abroad().map_or(Ok(()), |abroad| abroad.settle(&self.group))
    }

    /// Makes room in the ring for one more call.
    #[inline(never)]
    fn catch_up(&mut self) -> Result<(), Halted> {
        self.group.compare_calls(&mut self.agreed, self.call + 1 - RUN_AHEAD as u64)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.group.raise(Member::RETIRED);
    }
}

impl Group {
    #[inline(always)]
    pub(crate) fn entry(&self, rank: usize, call: u64) -> &Entry {
        self.block.region(rank).get(self.layout.entry(call))
    }

    /// Compares this rank's calls after `agreed`, up to `last`, with every peer's.
    #[inline(never)]
    pub(crate) fn compare_calls(&self, agreed: &mut u64, last: u64) -> Result<(), Halted> {
        for call in *agreed + 1..=last {
            let signature = self.entry(self.seat, call).signature();
            Stragglers {
                group: self,
                call,
                signature,
                ranks: 0..self.seats(),
                stage: POSTED,
                peek: 0,
            }
            .wait()?;
            *agreed = call;
        }
        Ok(())
    }
}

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
