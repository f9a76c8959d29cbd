//! The GPU's executor. It records an algorithm's steps for one slice, and the kernel repeats them.
//!
//! The algorithm runs as if every block of the buffers were one slice long. Each place in a buffer
//! is then moved to where its block really starts, and each pass is limited to the bytes left in
//! that block. So the list does not grow with the message, and uneven blocks need no steps of their
//! own.

use std::ops::Range;

use symcoll_collectives::select::Plan;
use symcoll_collectives::{Call, Lengths};
use symcoll_core::executor::{Area, Combine, DONE, Executor, Place, Put, Stage};
use symcoll_core::{Cause, DType, Halted, Result};
use symcoll_device::MAX_RANKS;

use crate::layout::{CHANNEL_HEAD, IN_EAGER, OWN, Program, Step, StepKind, THREADS};
use crate::shape::Shape;

/// Writes one rank's steps into a [`Program`].
pub(crate) struct Recorder<'a> {
    program: &'a mut Program,
    /// The addresses of this rank's input and output.
    buffers: [u64; 2],
    shape: &'a Shape,
    /// How many of the program's steps and places are in use.
    steps: usize,
    places: usize,
    branch: Branch,
}

/// The state of the branch being recorded: the direct one, or the staged one.
#[derive(Default)]
struct Branch {
    slice: usize,
    published: Vec<Area>,
    /// Whether a pass has written memory since the last signal.
    has_written: bool,
    /// The latest stage at which a step has waited for every peer.
    reached: Stage,
    /// Threads given to earlier passes. The next pass starts after them.
    busy_threads: usize,
}

impl<'a> Recorder<'a> {
    /// A recorder for `program`, whose context and channels have been filled in.
    pub fn new(program: &'a mut Program, buffers: [u64; 2], shape: &'a Shape) -> Self {
        Self { program, buffers, shape, steps: 0, places: 0, branch: Branch::default() }
    }

    /// Appends the steps of `plan` for blocks of `slice` bytes, and returns the areas that it
    /// publishes.
    pub fn record(&mut self, plan: Plan, slice: usize) -> Result<Vec<Area>> {
        let (even, rank, size) = (self.shape.even, self.rank(), self.size());
        let needs = even.needs(slice, rank, size)?;
        let lengths = Lengths::Apart(needs.input.unwrap_or(0), needs.output.unwrap_or(0));
        let call = Call::new(even, DType::U8, lengths, rank, size)?;
        self.program.staged_start = self.steps as u64;
        self.branch = Branch { slice, ..Branch::default() };
        // Only a wait can fail, and recording does not wait.
        let _ = symcoll_collectives::run(self, &call, plan);
        if !self.branch.published.is_empty() {
            // A final wait detects a peer that failed, and so may have reused its input, during the
            // reads.
            let _ = self.wait_until_all(0..self.size(), DONE);
        }
        self.push(StepKind::End, 0..0, 0);
        Ok(std::mem::take(&mut self.branch.published))
    }

    /// Forgets what has been recorded.
    pub fn clear(&mut self) {
        (self.steps, self.places) = (0, 0);
    }

    /// Appends a step. The test below shows that any call of the largest team fits.
    fn push(&mut self, kind: StepKind, numbers: Range<usize>, amount: usize) -> &mut Step {
        let (first, second, place) = (numbers.start as u8, numbers.end as u8, self.places as u8);
        let (step, amount) = (&mut self.program.steps[self.steps], amount as u64);
        *step = Step { kind: kind as u8, first, second, place, thread: 0, alignment: 0, amount };
        self.steps += 1;
        step
    }

    /// A place as the kernel takes it, and the bytes left in its block.
    fn encode(&self, Place { rank, area, offset }: Place) -> (u64, usize) {
        if !matches!(area, Area::Input | Area::Output) {
            let address = self.program.channels[rank] + (CHANNEL_HEAD + offset) as u64;
            return (address << 8 | IN_EAGER, usize::MAX);
        }
        let (index, within) = (offset / self.branch.slice, offset % self.branch.slice);
        let block = self.shape.block(rank, area, index);
        let offset = (block.start + within) as u64;
        let word = match rank == self.rank() {
            true => (self.buffers[area as usize] + offset) << 8 | OWN,
            false => offset << 8 | (area as usize * MAX_RANKS + rank) as u64,
        };
        (word, block.len().saturating_sub(within))
    }
}

impl Executor for Recorder<'_> {
    fn rank(&self) -> usize {
        self.program.context.rank as usize
    }

    fn size(&self) -> usize {
        self.program.context.size as usize
    }

    fn publish(&mut self, areas: &[Area]) -> bool {
        self.branch.published = areas.into();
        true
    }

    fn all_published(&mut self) -> Result<bool, Halted> {
        self.push(StepKind::Choose, 0..0, 0);
        Ok(true)
    }

    fn reduce_copy(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    ) {
        let mut places = Vec::from_iter(sources.into_iter().map(|place| self.encode(place)));
        let (sources, source) = (places.len(), places[0].0);
        let targets = targets.into_iter().map(|place| self.encode(place));
        places.extend(targets.filter(|place| how != Combine::Copy || place.0 != source));
        if bytes == 0 || places.len() == sources {
            return;
        }
        let kind = match how {
            Combine::Copy => StepKind::Copy,
            Combine::Reduce => StepKind::Reduce,
            Combine::Prefix => StepKind::Prefix,
        };
        self.program.limits[self.steps] =
            places.iter().map(|place| place.1).min().unwrap_or(0) as u64;
        let thread = (self.branch.busy_threads % THREADS) as u16;
        let step = self.push(kind, sources..places.len() - sources, bytes);
        // Published buffers, slices and channels are all aligned, so the offsets decide the
        // alignment.
        (step.thread, step.alignment) =
            (thread, places.iter().fold(0, |bits, place| bits | (place.0 >> 8) as u16 & 15));
        for (word, _) in places {
            self.program.places[self.places] = word;
            self.places += 1;
        }
        self.branch.busy_threads += bytes.div_ceil(16).next_multiple_of(32);
        self.branch.has_written = true;
    }

    fn put_signal(&mut self, puts: impl IntoIterator<Item = Put>, _: Range<usize>, stage: Stage) {
        self.put(puts);
        let has_written = std::mem::take(&mut self.branch.has_written);
        let kind = if has_written { StepKind::Release } else { StepKind::Signal };
        self.push(kind, 0..0, stage as usize);
    }

    fn wait_until_all(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted> {
        if stage > self.branch.reached && !ranks.is_empty() {
            if ranks.len() == self.size() {
                self.branch.reached = stage;
            }
            self.push(StepKind::Wait, ranks, stage as usize);
        }
        Ok(())
    }

    fn fail(&mut self, _: Cause) -> Halted {
        Halted
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use symcoll_collectives::Collective::*;
    use symcoll_collectives::select::Table;
    use symcoll_core::{Algorithm, Op};

    use super::*;
    use crate::layout::EAGER;

    #[test]
    fn every_call_of_the_largest_team_fits_in_a_program() {
        let (op, root, size) = (Op::Sum, 0, MAX_RANKS);
        let calls = [
            (Allreduce(op), 1),
            (Reduce { op, root }, 1),
            (Scan(op), 1),
            (Broadcast { root }, 1),
            (Allgather, size),
            (Gather { root }, size),
            (ReduceScatter(op), size),
            (Scatter { root }, size),
            (Alltoall, size),
        ];
        for ((even, blocks), rank) in
            calls.into_iter().flat_map(|call| [(call, 0), (call, size - 1)])
        {
            let shape = Shape { even, uneven: Vec::new(), longest: 1 << 30 };
            assert_eq!(shape.total(size).unwrap(), blocks << 30);
            let mut program = Program::zeroed();
            (program.context.rank, program.context.size) = (rank as i32, size as i32);
            let [_, chunk, cell] =
                Table::with_sync_cost(0, EAGER, Some(Algorithm::TwoShot), size).thresholds();
            let plan = Plan { direct: true, two_shot: true, in_output: false, chunk, cell };
            let mut recorder = Recorder::new(&mut program, [0, 1 << 40], &shape);
            assert!(!recorder.record(plan, 1 << 20).unwrap().is_empty());
            let (staged, slice) =
                (Plan { direct: false, ..plan }, plan.single_chunk(even.kind(), size));
            assert!(recorder.record(staged, slice).unwrap().is_empty());
        }
    }
}
