//! The NPU's executor. It turns each step of a collective into tasks on the caller's stream.
//!
//! Before the first step, the ranks make one allgather on the host. It compares their signatures,
//! and carries their buffer descriptors and metadata. The rest is in stream order: a signal is a
//! copy to this rank's flag on each peer, and a wait is a value wait on the peers' flags here.

use std::ops::Range;

use bytemuck::cast_slice;
use symcoll_collectives::select::Plan;
use symcoll_core::executor::{Area, Combine, Executor, POSTED, Place, Put, RUN_AHEAD, Stage};
use symcoll_core::{Cause, Halted, Result};
use symcoll_device::{Launch, MAX_RANKS};
use symcoll_runtime::CallSite;

use crate::probe::Reduction;
use crate::proxy::{FlagWait, Proxy};
use crate::queue::{DevicePointer, Queue, Until};
use crate::reducer::{Pass, Reducer};
use crate::staging;

/// The state that lasts from one collective to the next.
pub(crate) struct CollectiveState {
    reducer: Reducer,
    reductions: Vec<Reduction>,
    /// The address of each rank's staging memory, as mapped here.
    staging: Vec<u64>,
    /// Added to a call's sequence number to give its number in the flags. Tests make that wrap.
    origin: u64,
    /// The stream already waits for every peer to post the calls up to this one.
    agreed: u64,
    /// This rank's latest signal.
    pub signalled: u64,
}

impl CollectiveState {
    pub fn new(
        reducer: Reducer,
        reductions: Vec<Reduction>,
        staging: Vec<u64>,
        first_call: u64,
    ) -> Self {
        let origin = first_call.saturating_sub(1);
        let signalled = staging::progress(origin, 0);
        Self { reducer, reductions, staging, origin, agreed: origin, signalled }
    }
}

/// Words of buffer descriptors in a rank's part of the allgather. Its metadata follows them.
const DESCRIPTORS: usize = 2 * MAX_RANKS;

struct NpuExecutor<'a> {
    launch: &'a Launch<'a>,
    state: &'a mut CollectiveState,
    proxy: &'a Proxy,
    queue: &'a Queue<'a>,
    /// The call's number in the flags.
    call: u64,
    /// This rank's part of the allgather.
    post: Vec<u64>,
    /// The result of the allgather, or empty before it.
    posts: Vec<u64>,
    /// The stream already waits for every peer to reach this stage.
    reached: Stage,
    /// After the first error, steps do nothing.
    outcome: Result<()>,
}

/// Puts the steps of one collective on `queue`.
pub(crate) fn run(
    launch: &Launch,
    plan: Plan,
    state: &mut CollectiveState,
    proxy: &Proxy,
    queue: &Queue,
) -> Result<()> {
    let (call, outcome) = (state.origin + launch.number, queue.refuse_capture());
    let (post, posts) = (vec![0; DESCRIPTORS], Vec::new());
    let mut executor =
        NpuExecutor { launch, state, proxy, queue, call, post, posts, reached: 0, outcome };
    let ran = symcoll_collectives::run(&mut executor, launch.call, plan);
    executor.outcome.and(ran.map(drop).map_err(|halted| proxy.group.error(halted)))
}

impl NpuExecutor<'_> {
    /// Runs `step` unless an earlier one failed. The first step is preceded by the allgather.
    fn step<R>(&mut self, step: impl FnOnce(&mut Self) -> Result<R>) -> Result<R, Halted> {
        self.outcome.as_ref().map_err(|_| Halted)?;
        let synced = if self.posts.is_empty() { self.sync() } else { Ok(()) };
        synced.and_then(|()| step(self)).map_err(|error| {
            self.outcome = Err(error);
            Halted
        })
    }

    fn sync(&mut self) -> Result<()> {
        self.posts = self.launch.host.exchange(self.launch.call.signature, &self.post)?;
        // This call's eager buffer is free once its last readers have posted a later call.
        if self.call - self.state.agreed > RUN_AHEAD as u64 {
            self.wait_for_flags(0..self.size(), self.call - RUN_AHEAD as u64, POSTED)?;
        }
        Ok(())
    }

    /// Makes the stream wait until `ranks` have reached `stage` of `call`.
    fn wait_for_flags(&mut self, ranks: Range<usize>, call: u64, stage: Stage) -> Result<()> {
        let (me, progress) = (self.rank(), staging::progress(call, stage));
        if ranks.len() == self.size() {
            self.state.agreed = call;
        }
        self.watch(ranks.clone(), progress)?;
        let flag = |peer| self.state.staging[me] + staging::flag(peer);
        let mut peers = ranks.filter(|&peer| peer != me);
        peers.try_for_each(|peer| self.queue.wait(flag(peer), Until::Reaches(progress)))
    }

    /// Has the proxy watch until the stream has sent its latest signal, and `ranks` are at
    /// `progress`.
    fn watch(&self, ranks: Range<usize>, progress: u64) -> Result<()> {
        let (site, after, is_borrowed) =
            (self.site(), self.state.signalled, self.queue.is_borrowed);
        self.proxy.watch(FlagWait { site, ranks, progress, after, is_borrowed })
    }

    fn posted(&self, rank: usize) -> &[u64] {
        &self.posts[rank * self.post.len()..][..self.post.len()]
    }

    fn locate(&self, Place { rank, area, offset }: Place) -> DevicePointer {
        let (me, base) = (self.rank(), self.state.staging[rank]);
        let address = match area {
            Area::Eager => base + staging::eager(self.call),
            Area::Slots => base + staging::FIRST_SLOT,
            _ if rank == me => self.launch.buffers[area as usize].start,
            _ => self.posted(rank)[area as usize * MAX_RANKS + me],
        };
        DevicePointer { address, is_own: rank == me }.skip(offset)
    }

    /// Reduces on the device if the probe found that exact, and otherwise on the proxy thread.
    fn reduce(&mut self, pass: Pass) -> Result<()> {
        if self.state.reductions.contains(&(pass.dtype, pass.op.into(), true)) {
            return self.state.reducer.run(self.queue, &pass);
        }
        self.proxy
            .run(self.queue, (self.site(), None), move |host| host.reduce(&pass).map(|()| true))
    }

    fn site(&self) -> CallSite {
        CallSite {
            call: self.launch.call.signature.kind().into(),
            sequence: Some(self.launch.number),
        }
    }
}

impl Executor for NpuExecutor<'_> {
    fn rank(&self) -> usize {
        self.proxy.group.rank()
    }

    fn size(&self) -> usize {
        self.proxy.group.size()
    }

    /// The allgather shows whether all ranks have published. If not, the streams skip the direct
    /// steps.
    fn publish(&mut self, areas: &[Area]) -> bool {
        if let Some(descriptors) = self.launch.descriptors(areas) {
            self.post[..DESCRIPTORS].copy_from_slice(cast_slice(&descriptors));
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
        self.step(|this| Ok(this.posted(rank)[DESCRIPTORS + index] as usize))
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
            match this.launch.call.reduction().filter(|_| how != Combine::Copy && bytes > 0) {
                Some((dtype, op)) => this.reduce(Pass { dtype, op, how, sources, targets, bytes }),
                None => this.queue.broadcast(sources[0], &targets, bytes),
            }
        });
    }

    fn put_signal(&mut self, puts: impl IntoIterator<Item = Put>, _: Range<usize>, stage: Stage) {
        self.put(puts);
        let _ = self.step(|this| {
            let me = this.rank();
            let flag = |rank: usize| this.state.staging[rank] + staging::flag(me);
            let progress = staging::progress(this.call, stage);
            this.queue.write(flag(me), progress)?;
            (0..this.size())
                .try_for_each(|peer| this.queue.copy(flag(peer), flag(me), size_of::<u64>()))?;
            this.state.signalled = progress;
            // If a task fails before this signal, only this rank's proxy can tell the peers.
            this.watch(0..0, progress)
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
            this.wait_for_flags(ranks, this.call, stage)
        })
    }

    fn fail(&mut self, cause: Cause) -> Halted {
        self.proxy.group.fail(self.site(), cause)
    }
}
