//! The order of a team's collectives: numbering them, comparing them, and bounding the run-ahead.
//!
//! Like the algorithms that it runs, it knows only this host: the ranks here are seats.

use std::sync::Arc;

use symcoll_core::pieces::Piece;
use symcoll_core::steps::{Buffers, Extents, POSTED, RUN_AHEAD};
use symcoll_core::{DType, Halted, Op, Signature};
use symcoll_kernels::Kernel;

use crate::control::Member;
use crate::memory::{Mover, Region};
use crate::protocol::{Entry, Offer};
use crate::stragglers::Stragglers;
use crate::{Executor, Group, Workbench};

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
