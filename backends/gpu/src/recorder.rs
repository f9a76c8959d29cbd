//! Writes down an algorithm's steps for one slice of a message. The kernel repeats them over the rest.
//!
//! The algorithm runs as if every block of the buffers were one slice long. Each place in a buffer
//! is then moved to where its block really starts, and each pass gets the bytes left in that block.
//! So the list does not grow with the message, and uneven blocks need no steps of their own.

use std::ops::Range;

use symcoll_core::executor::{Area, Combine, DONE, Executor, Place, Put, Stage};
use symcoll_core::{Cause, Halted};
use symcoll_device::MAX_RANKS;

use crate::layout::{IN_PACKET, LANE_HEAD, OWN, Program, Step, StepKind, THREADS};

/// The real bytes of a block, given whose buffer it is in, which buffer, and its number there.
pub type Blocks<'a> = &'a dyn Fn(usize, Area, usize) -> Range<usize>;

/// One rank's call, as it is being written into a program.
pub struct Recorder<'a> {
    program: &'a mut Program,
    /// The addresses of this rank's input and output.
    buffers: [u64; 2],
    blocks: Blocks<'a>,
    steps: usize,
    places: usize,
    branch: Branch,
}

/// The state of the branch being recorded: the direct one, or the staged one.
#[derive(Default)]
struct Branch {
    slice: usize,
    published: Vec<Area>,
    has_written: bool,
    reached: Stage,
    busy_threads: usize,
}

impl<'a> Recorder<'a> {
    /// A recorder for `program`, whose context and lanes have been filled in.
    pub fn new(program: &'a mut Program, buffers: [u64; 2], blocks: Blocks<'a>) -> Self {
        Self { program, buffers, blocks, steps: 0, places: 0, branch: Branch::default() }
    }

    /// Appends what `algorithm` does with blocks of `slice` bytes, as if every offer were accepted.
    /// It returns the areas that were offered.
    pub fn record(&mut self, slice: usize, algorithm: impl FnOnce(&mut Self)) -> Vec<Area> {
        self.program.staged_start = self.steps as u64;
        self.branch = Branch { slice, ..Branch::default() };
        algorithm(self);
        if !self.branch.published.is_empty() {
            // A last look at every peer shows if one gave up while its input was being read.
            let _ = self.wait_until_all(0..self.size(), DONE);
        }
        self.push(StepKind::End, 0..0, 0);
        std::mem::take(&mut self.branch.published)
    }

    /// Forgets what has been recorded.
    pub fn clear(&mut self) {
        (self.steps, self.places) = (0, 0);
    }

    /// The lists hold any call of the largest team, which a test checks.
    fn push(&mut self, kind: StepKind, numbers: Range<usize>, amount: usize) -> &mut Step {
        let (first, second, place) = (numbers.start as u8, numbers.end as u8, self.places as u8);
        let step = &mut self.program.steps[self.steps];
        *step = Step {
            kind: kind as u8,
            first,
            second,
            place,
            thread: 0,
            alignment: 0,
            amount: amount as u64,
        };
        self.steps += 1;
        step
    }

    /// A place as the kernel takes it, and the bytes left in its block.
    fn encode(&self, Place { rank, area, offset }: Place) -> (u64, usize) {
        if !matches!(area, Area::Input | Area::Output) {
            return (
                (self.program.lanes[rank] + (LANE_HEAD + offset) as u64) << 8 | IN_PACKET,
                usize::MAX,
            );
        }
        let (block, within) =
            ((self.blocks)(rank, area, offset / self.branch.slice), offset % self.branch.slice);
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
        self.push(StepKind::Accept, 0..0, 0);
        Ok(true)
    }

    /// Only uneven calls take notes, and they are recorded as even ones.
    fn set_metadata(&mut self, _: impl Iterator<Item = usize>) {}

    fn metadata(&mut self, _: usize, _: usize) -> Result<usize, Halted> {
        Err(Halted)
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
        places.extend(
            targets
                .into_iter()
                .map(|place| self.encode(place))
                .filter(|place| how != Combine::Copy || place.0 != source),
        );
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
        // Offered buffers, slices and lanes are all aligned, so the offsets tell.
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
        let kind = if std::mem::take(&mut self.branch.has_written) {
            StepKind::Release
        } else {
            StepKind::Signal
        };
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
