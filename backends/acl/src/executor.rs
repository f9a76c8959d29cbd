//! Turns the steps of one collective into tasks on a stream.
//!
//! The ranks meet once on the host, to compare their calls and to exchange offers and notes. All
//! the rest is in stream order: a signal is a copy to each peer's flag, and a wait is a value wait.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use symcoll_core::executor::{Area, Combine, Executor, POSTED, Place, Put, RUN_AHEAD, Stage};
use symcoll_core::{CallKind, Cause, DType, Halted, Op, Result, lock};
use symcoll_device::{Descriptors, MAX_RANKS, Stream};
use symcoll_runtime::CallSite;

use crate::proxy::FlagWait;
use crate::queue::{DevicePointer, Queue, Until};
use crate::reducer::{Pass, Reducer};
use crate::{Member, staging};

/// One rank's side of one collective.
pub struct Collective<'a> {
    /// Which it is.
    pub kind: CallKind,
    /// Its place among the team's collectives, from 1.
    pub number: u64,
    /// Its type and operator, if it reduces.
    pub reduction: Option<(DType, Op)>,
    /// The addresses of the input and of the output.
    pub buffers: [u64; 2],
    /// Where each rank has some of those buffers mapped, if they are symmetric.
    pub descriptors: &'a dyn Fn(&[Area]) -> Option<Descriptors>,
    /// An allgather on the host, which fails if the ranks' calls differ.
    pub sync: &'a dyn Fn(&[u64]) -> Result<Vec<u64>>,
}

/// What carries over from one collective to the next.
pub(crate) struct CollectiveState {
    reducer: Reducer,
    /// What precedes the first call's number in the flags.
    origin: u64,
    /// The stream waits until every peer has posted the calls up to this one.
    agreed: u64,
    /// This rank's latest signal.
    pub signalled: u64,
}

impl CollectiveState {
    pub fn new(reducer: Reducer, first_call: u64) -> Self {
        let origin = first_call.saturating_sub(1);
        Self { reducer, origin, agreed: origin, signalled: staging::progress(origin, 0) }
    }
}

/// Words of offers in what a rank posts. Its notes follow them.
const OFFERS: usize = 2 * MAX_RANKS;

/// One collective, as it is being put on a stream.
pub struct NpuExecutor<'a> {
    member: &'a Member,
    collective: &'a Collective<'a>,
    state: &'a mut CollectiveState,
    queue: &'a Queue<'a>,
    call: u64,
    post: Vec<u64>,
    /// Every rank's post. It is empty until they have met.
    posts: Vec<u64>,
    /// The stream waits until every peer is at this stage.
    reached: Stage,
    /// After the first error, steps do nothing.
    outcome: Result<()>,
}

impl Member {
    /// Puts the steps that `algorithm` takes on `stream`, which follows the last collective's.
    pub fn collective<R>(
        &self,
        collective: &Collective,
        stream: &Stream,
        algorithm: impl FnOnce(&mut NpuExecutor) -> Result<R, Halted>,
    ) -> Result<()> {
        let state = &mut *lock(&self.state);
        self.npu.queue(stream, |queue| {
            let mut executor = NpuExecutor {
                member: self,
                collective,
                call: state.origin + collective.number,
                state,
                queue,
                post: vec![0; OFFERS],
                posts: Vec::new(),
                reached: 0,
                outcome: queue.refuse_capture(),
            };
            let halted = algorithm(&mut executor).err();
            executor.outcome.and(halted.map_or(Ok(()), |halted| Err(self.group.error(halted))))
        })
    }
}

impl NpuExecutor<'_> {
    /// Takes a step, once the ranks have met and unless one has gone wrong.
    fn step<R>(&mut self, step: impl FnOnce(&mut Self) -> Result<R>) -> Result<R, Halted> {
        self.outcome.as_ref().map_err(|_| Halted)?;
        let met = if self.posts.is_empty() { self.sync() } else { Ok(()) };
        met.and_then(|()| step(self)).map_err(|error| {
            self.outcome = Err(error);
            Halted
        })
    }

    fn sync(&mut self) -> Result<()> {
        self.posts = (self.collective.sync)(&self.post)?;
        // This call's packet is free once its last readers have gone on to a later call.
        if self.call - self.state.agreed > RUN_AHEAD as u64 {
            self.hold(0..self.size(), self.call - RUN_AHEAD as u64, POSTED)?;
        }
        Ok(())
    }

    fn hold(&mut self, ranks: Range<usize>, call: u64, stage: Stage) -> Result<()> {
        let (me, progress) = (self.rank(), staging::progress(call, stage));
        if ranks.len() == self.size() {
            self.state.agreed = call;
        }
        self.expect(ranks.clone(), progress)?;
        let wait = |peer| {
            self.queue.wait(self.member.staging[me] + staging::flag(peer), Until::Reaches(progress))
        };
        ranks.filter(|&peer| peer != me).try_for_each(wait)
    }

    /// Has the host thread watch the stream until it is at its latest signal, and `ranks` at `progress`.
    fn expect(&self, ranks: Range<usize>, progress: u64) -> Result<()> {
        let (site, after, is_borrowed) =
            (self.site(), self.state.signalled, self.queue.is_borrowed);
        self.member.proxy.expect(FlagWait { site, ranks, progress, after, is_borrowed })
    }

    fn posted(&self, rank: usize) -> &[u64] {
        &self.posts[rank * self.post.len()..][..self.post.len()]
    }

    fn locate(&self, Place { rank, area, offset }: Place) -> DevicePointer {
        let (me, kept) = (self.rank(), self.member.staging[rank]);
        let address = match area {
            Area::Eager => kept + staging::packet(self.call),
            Area::Slots => kept + staging::FIRST_SLOT,
            _ if rank == me => self.collective.buffers[area as usize],
            _ => self.posted(rank)[area as usize * MAX_RANKS + me],
        };
        DevicePointer { address, is_own: rank == me }.skip(offset)
    }

    fn reduce(&mut self, pass: Pass) -> Result<()> {
        if self.member.reductions.contains(&(pass.dtype, pass.op.into(), true)) {
            return self.state.reducer.run(self.queue, &pass);
        }
        self.member.proxy.operation(
            self.queue,
            (self.site(), None),
            Arc::new(move |host_copier| host_copier.reduce(&pass).map(|()| true)),
        )
    }

    fn site(&self) -> CallSite {
        CallSite { call: self.collective.kind.into(), sequence: Some(self.collective.number) }
    }
}

impl Executor for NpuExecutor<'_> {
    fn rank(&self) -> usize {
        self.member.group.rank()
    }

    fn size(&self) -> usize {
        self.member.group.size()
    }

    /// The host knows every rank's answer, so unless all offer, the streams need not meet for it.
    fn publish(&mut self, areas: &[Area]) -> bool {
        if let Some(descriptors) = (self.collective.descriptors)(areas) {
            self.post[..OFFERS].copy_from_slice(cast_slice(&descriptors));
        }
        self.all_published() == Ok(true)
    }

    fn all_published(&mut self) -> Result<bool, Halted> {
        self.step(|this| Ok((0..this.size()).all(|rank| this.posted(rank)[0] != 0)))
    }

    fn set_metadata(&mut self, numbers: impl Iterator<Item = usize>) {
        self.post.extend(numbers.map(|number| number as u64));
    }

    fn metadata(&mut self, rank: usize, index: usize) -> Result<usize, Halted> {
        self.step(|this| Ok(this.posted(rank)[OFFERS + index] as usize))
    }

    fn reduce_copy(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    ) {
        let _ = self.step(|this| {
            let sources = Vec::from_iter(sources.into_iter().map(|place| this.locate(place)));
            let targets = Vec::from_iter(targets.into_iter().map(|place| this.locate(place)));
            match this.collective.reduction.filter(|_| how != Combine::Copy && bytes > 0) {
                Some((dtype, op)) => this.reduce(Pass { dtype, op, how, sources, targets, bytes }),
                None => this.queue.spread(sources[0], &targets, bytes),
            }
        });
    }

    fn put_signal(&mut self, puts: impl IntoIterator<Item = Put>, _: Range<usize>, stage: Stage) {
        self.put(puts);
        let _ = self.step(|this| {
            let me = this.rank();
            let flag = |rank: usize| this.member.staging[rank] + staging::flag(me);
            let progress = staging::progress(this.call, stage);
            this.queue.write(flag(me), progress)?;
            (0..this.size())
                .try_for_each(|peer| this.queue.copy(flag(peer), flag(me), size_of::<u64>()))?;
            this.state.signalled = progress;
            // If a task fails before this signal, only this rank's host thread can tell the peers.
            this.expect(0..0, progress)
        });
    }

    fn wait_until_all(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted> {
        self.step(|this| {
            if stage <= this.reached || ranks.is_empty() {
                return Ok(());
            }
            if ranks.len() == this.size() {
                this.reached = stage;
            }
            this.hold(ranks, this.call, stage)
        })
    }

    fn fail(&mut self, cause: Cause) -> Halted {
        self.member.group.fail(self.site(), cause)
    }
}
