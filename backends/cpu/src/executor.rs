//! Takes the steps of one collective call, as they come.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use symcoll_core::arena::FIRST_SEGMENT;
use symcoll_core::steps::{Area, Combine, POSTED, Place, SLOTS, Stage, Steps};
use symcoll_core::{Cause, Halted, Signature};
use symcoll_kernels::{Kernel, finish_streaming};

use crate::control::Member;
use crate::memory::{Lines, Mover, Region};
use crate::protocol::{Entry, Offer};
use crate::stragglers::Stragglers;
use crate::waiting::Watch;
use crate::{Engine, Group};

/// How long a failed call waits for peers to stop writing its output, before it shuts them out.
const GRACE: Duration = Duration::from_millis(20);
/// The same, where shutting them out would fail another team. Each MiB adds a millisecond.
const LONG_GRACE: Duration = Duration::from_millis(300);

/// Bytes of a packet that are polled along with its signal. More would slow its writer down.
const PEEK: usize = 256;

/// One rank's side of one collective call.
pub struct Executor<'a> {
    memory: Memory<'a>,
    mover: &'a mut Mover,
    pending: &'a mut Vec<usize>,
    agreed: &'a mut u64,
    call: u64,
    signature: Signature,
    kernel: Kernel,
    offer: Offer,
    is_posted: bool,
    /// Whether the buffers are too large for the cache, so that outputs should bypass it.
    streams: bool,
    /// Every peer has been seen at this stage.
    reached: Stage,
}

/// What the places of a call refer to.
struct Memory<'a> {
    group: &'a Group,
    rank: usize,
    /// The offset of this call's entry in every ring.
    entry: usize,
    input: Region<'a>,
    output: Region<'a>,
    offers: &'a mut Vec<Offer>,
    has_traded: &'a mut bool,
}

impl<'a> Memory<'a> {
    #[inline(always)]
    fn at(&self, place: Place, bytes: usize) -> Region<'a> {
        let Group { block, layout, .. } = self.group;
        let area = match place.area {
            Area::Input if place.rank == self.rank => self.input,
            Area::Output if place.rank == self.rank => self.output,
            Area::Input => self.accepted(place.rank, 0),
            Area::Output => self.accepted(place.rank, 2),
            Area::Packet => {
                block.region(place.rank).part(self.entry + size_of::<Entry>(), layout.tile)
            }
            Area::Slots => {
                let partner = place.rank ^ usize::from(*self.has_traded);
                let home = if partner < block.seats() { partner } else { place.rank };
                block.region(home).part(layout.slots, SLOTS * layout.tile)
            }
        };
        area.part(place.offset, bytes)
    }

    /// [`Self::offered`] once that has succeeded.
    #[inline(never)]
    fn accepted(&self, rank: usize, word: usize) -> Region<'a> {
        self.offered(rank, word).unwrap_or(Region::readable(&[]))
    }

    /// The buffer that starts at `word` in the offer of `rank`.
    fn offered(&self, rank: usize, word: usize) -> std::io::Result<Region<'a>> {
        let [offset, length] = [word, word + 1].map(|word| self.offers[rank][word] as usize);
        if length == 0 {
            return Ok(Region::readable(&[]));
        }
        self.group.job.heap.region(self.group.job_seat(rank), offset..offset + length)
    }

    #[inline(always)]
    fn entry(&self, rank: usize) -> &'a Entry {
        self.group.block.region(rank).get(self.entry)
    }

    fn note(&self, rank: usize, index: usize) -> &'a AtomicU64 {
        let notes = self.entry + size_of::<Entry>() + self.group.layout.tile;
        self.group.block.region(rank).get(notes + index * size_of::<u64>())
    }
}

impl<'a> Executor<'a> {
    #[inline(always)]
    pub(crate) fn new(
        engine: &'a mut Engine,
        signature: Signature,
        kernel: Kernel,
        input: Region<'a>,
        output: Region<'a>,
    ) -> Self {
        let Engine { group, call, agreed, mover, offers, pending, has_traded, .. } = engine;
        let footprint = (input.len() + output.len()) * group.seats();
        Self {
            streams: footprint > group.job.last_cache,
            memory: Memory {
                group,
                rank: group.seat,
                entry: group.layout.entry(*call),
                input,
                output,
                offers,
                has_traded,
            },
            mover,
            pending,
            agreed,
            call: *call,
            signature,
            kernel,
            offer: Offer::default(),
            is_posted: false,
            reached: 0,
        }
    }

    /// Ends the call. On return no peer will write the output, and a success can be trusted.
    #[inline(always)]
    pub(crate) fn finish<R>(&mut self, outcome: Result<R, Halted>) -> Result<R, Halted> {
        if self.streams {
            finish_streaming();
        }
        if self.offer[0] != 0 {
            self.withdraw(outcome.is_ok())?;
        }
        outcome
    }

    #[inline(never)]
    fn withdraw(&mut self, succeeded: bool) -> Result<(), Halted> {
        let group = self.memory.group;
        let is_output_offered = self.offer[3] != 0;
        if succeeded {
            // A peer that failed took its input back, perhaps while this rank was reading it.
            fence(std::sync::atomic::Ordering::Acquire);
            if is_output_offered && group.job.heap.locate(self.memory.output).is_none() {
                let reason = "a failed call on another team shared a page with this output".into();
                self.fail(Cause::Aborted { rank: group.rank(), reason });
            }
            if group.check().is_ok() {
                return Ok(());
            }
        }
        group.raise(Member::HALTED);
        fence(SeqCst);
        // A peer that has yet to accept the offers will see the failure before it writes anything.
        let may_write = |rank: usize| {
            group.member(rank).direct_call.load(SeqCst) == self.call
                && self.memory.entry(rank).stage(self.call) == POSTED
                && group.member(rank).flags.load(SeqCst) & Member::HALTED == 0
                && !group.job.presence(group.job_seat(rank)).has_ended()
        };
        let started = Instant::now();
        while is_output_offered && (0..group.seats()).any(may_write) {
            if started.elapsed() > GRACE && self.shut_out_writers(started.elapsed()) {
                break;
            }
            std::thread::sleep(GRACE / 100);
        }
        Err(Halted)
    }

    /// Makes the output's pages private, and says whether it did. Puts to such pages would be lost,
    /// so if they are a window's, the team that allocated it fails first.
    #[cold]
    fn shut_out_writers(&self, waited: Duration) -> bool {
        let Memory { group, output, .. } = self.memory;
        if let Some(owner) = group.job.owner_of_window(output).filter(|owner| owner.check().is_ok())
        {
            if waited < LONG_GRACE + Duration::from_millis(output.len() as u64 >> 20) {
                return false;
            }
            let reason = format!(
                "a call on team \"{}\" failed while a stalled rank was writing to one of this team's windows",
                group.name()
            );
            owner.fail("abort".into(), Cause::Aborted { rank: owner.rank(), reason });
        }
        group.job.heap.detach(output, group.block.offset(group.seat)).is_ok()
    }

    #[inline(never)]
    fn stream(&mut self, source: Place, target: Place, bytes: usize) {
        self.combine(Combine::Copy, [source], [target], bytes);
    }

    #[inline(always)]
    fn stragglers(&self, ranks: Range<usize>, stage: Stage) -> Stragglers<'a> {
        let (group, call, signature) = (self.memory.group, self.call, self.signature);
        let has_packets = self.offer[0] == 0 && stage == POSTED + 1;
        let peek = if has_packets { self.memory.output.len().min(PEEK) } else { 0 };
        Stragglers { group, call, signature, ranks, stage, peek }
    }

    /// Runs a wait. One for all ranks also compares any earlier calls that have not been compared.
    #[inline(always)]
    fn meet(
        &mut self,
        ranks: Range<usize>,
        stage: Stage,
        wait: impl FnOnce(&mut Self, Stragglers<'a>) -> Result<(), Halted>,
    ) -> Result<(), Halted> {
        let is_everyone = ranks.len() == self.size();
        if is_everyone && *self.agreed + 1 < self.call {
            self.memory.group.compare_calls(self.agreed, self.call - 1)?;
        }
        wait(self, self.stragglers(ranks, stage))?;
        if is_everyone {
            (*self.agreed, self.reached) = (self.call, stage);
        }
        Ok(())
    }
}

impl Steps for Executor<'_> {
    #[inline(always)]
    fn rank(&self) -> usize {
        self.memory.rank
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.memory.group.seats()
    }

    fn offer(&mut self, areas: &[Area]) -> bool {
        let mut offer = [FIRST_SEGMENT as u64, 0, 0, 0];
        for (area, region, word) in
            [(Area::Input, self.memory.input, 0), (Area::Output, self.memory.output, 2)]
        {
            if areas.contains(&area) && region.len() > 0 {
                let Some(offset) = self.memory.group.job.heap.locate(region) else { return false };
                (offer[word], offer[word + 1]) = (offset as u64, region.len() as u64);
            }
        }
        self.offer = offer;
        true
    }

    fn accept_offers(&mut self) -> Result<bool, Halted> {
        self.memory.offers.clear();
        for rank in 0..self.size() {
            let offer =
                if rank == self.rank() { self.offer } else { self.memory.entry(rank).offer() };
            if offer == Offer::default() {
                return Ok(false);
            }
            self.memory.offers.push(offer);
            if let Err(error) = self.memory.offered(rank, 0).and(self.memory.offered(rank, 2)) {
                let reason = format!("cannot map a peer's buffers: {error}");
                return Err(self.fail(Cause::Aborted { rank: self.memory.group.rank(), reason }));
            }
        }
        // Pairs with the fence in `withdraw`: a rank that gave up sees this store, or is seen.
        self.memory.group.member(self.rank()).direct_call.store(self.call, Relaxed);
        fence(SeqCst);
        self.memory.group.check().map(|()| true)
    }

    fn note(&mut self, numbers: impl Iterator<Item = usize>) {
        for (index, number) in numbers.take(self.size() + 2).enumerate() {
            self.memory.note(self.rank(), index).store(number as u64, Relaxed);
        }
    }

    fn noted(&mut self, rank: usize, index: usize) -> Result<usize, Halted> {
        Ok(self.memory.note(rank, index).load(Relaxed) as usize)
    }

    #[inline(always)]
    fn combine(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    ) {
        if bytes == 0 {
            return;
        }
        let memory = &self.memory;
        let mut pass = self.mover.pass(how, bytes);
        for place in sources {
            pass.source(memory.at(place, bytes));
        }
        for place in targets {
            let lines = match place.area {
                Area::Output if self.streams => Lines::Uncached,
                Area::Output if place.rank == memory.rank => Lines::Own,
                _ => Lines::Shared,
            };
            pass.target(memory.at(place, bytes), lines);
        }
        pass.run(&memory.group.job.muscle, self.kernel);
    }

    #[inline(always)]
    fn copy(&mut self, source: Place, target: Place, bytes: usize) {
        if self.streams && target.area == Area::Output {
            return self.stream(source, target, bytes);
        }
        let (source, target) = (self.memory.at(source, bytes), self.memory.at(target, bytes));
        if source.start() != target.start() {
            self.memory.group.job.muscle.copy(target, source);
        }
    }

    #[inline(always)]
    fn signal(&mut self, stage: Stage) {
        let entry = self.memory.entry(self.rank());
        // Only a direct call streams to peers. Others can finish streaming when they end.
        if self.streams && self.offer[0] != 0 {
            finish_streaming();
        }
        if !std::mem::replace(&mut self.is_posted, true) {
            entry.describe(self.signature, self.offer);
        }
        entry.advance(self.call, stage);
        self.memory.group.member(self.rank()).doorbell.ring();
    }

    #[inline(always)]
    fn wait(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted> {
        if stage <= self.reached {
            return Ok(());
        }
        self.meet(
            ranks,
            stage,
            #[inline(always)]
            |_, stragglers| stragglers.wait(),
        )
    }

    #[inline(always)]
    fn each_arrival(
        &mut self,
        ranks: Range<usize>,
        stage: Stage,
        mut body: impl FnMut(&mut Self, usize),
    ) -> Result<(), Halted> {
        self.meet(
            ranks.clone(),
            stage,
            #[inline(always)]
            |this, stragglers| {
                let me = this.rank();
                // With one peer, as in every broadcast, there is no order to choose.
                if ranks.len() <= 1 + usize::from(ranks.contains(&me)) {
                    stragglers.wait()?;
                    for rank in ranks.filter(|&rank| rank != me) {
                        body(this, rank);
                    }
                    return Ok(());
                }
                this.pending.clear();
                // Popped from the back, so that each rank starts with its successor.
                let (before, after) =
                    (ranks.start..me.min(ranks.end), ranks.start.max(me + 1)..ranks.end);
                this.pending.extend(before.rev().chain(after.rev()));
                while !this.pending.is_empty() {
                    let has_arrived = |&rank: &usize| stragglers.has_arrived(rank);
                    let look = || this.pending.iter().rposition(has_arrived);
                    let position = this.memory.group.wait_for(|| stragglers.clone(), look)?;
                    let rank = this.pending.swap_remove(position);
                    stragglers.compare(rank, this.memory.entry(rank))?;
                    body(this, rank);
                }
                Ok(())
            },
        )
    }

    /// Reading a line that another core wrote moves it to the reader, who can then write it for free.
    /// So neighbours trade slots. That is safe, as no slot is written until all have posted the call.
    #[inline(always)]
    fn leave_slots(&mut self) {
        *self.memory.has_traded ^= true;
    }

    fn fail(&mut self, cause: Cause) -> Halted {
        self.memory.group.fail(self.stragglers(0..0, POSTED).site(), cause)
    }
}
