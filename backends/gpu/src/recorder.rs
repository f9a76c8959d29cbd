//! Writes down an algorithm's steps for one slice of a message. The kernel repeats them over the rest.
//!
//! The algorithm runs as if every block of the buffers were one slice long. Each place in a buffer
//! is then moved to where its block really starts, and each pass gets the bytes left in that block.
//! So the list does not grow with the message, and uneven blocks need no steps of their own.

use std::ops::Range;

use symcoll_core::steps::{Area, Combine, DONE, Place, Stage, Steps};
use symcoll_core::{Cause, Halted};

use crate::layout::{MAX_RANKS, StepKind};

/// The real bytes of a block, given whose buffer it is in, which buffer, and its number there.
pub type Blocks<'a> = &'a dyn Fn(usize, Area, usize) -> Range<usize>;

/// One branch of one rank's call.
pub struct Recorder<'a> {
    rank: usize,
    size: usize,
    slice: usize,
    blocks: Blocks<'a>,
    steps: &'a mut Vec<u64>,
    /// The areas that the algorithm has offered.
    offered: Vec<Area>,
    has_written: bool,
    reached: Stage,
}

impl<'a> Recorder<'a> {
    /// Appends to `steps` what `algorithm` does, as if every offer were accepted. It returns the
    /// areas that were offered.
    pub fn record(
        (rank, size): (usize, usize),
        slice: usize,
        blocks: Blocks<'a>,
        steps: &'a mut Vec<u64>,
        algorithm: impl FnOnce(&mut Self),
    ) -> Vec<Area> {
        let mut recorder = Self { rank, size, slice, blocks, steps, offered: Vec::new(), has_written: false, reached: 0 };
        algorithm(&mut recorder);
        if !recorder.offered.is_empty() {
            // A last look at every peer shows if one gave up while its input was being read.
            let _ = recorder.wait(0..size, DONE);
        }
        recorder.push(StepKind::End, 0, 0, 0);
        recorder.offered
    }

    fn push(&mut self, kind: StepKind, first: usize, second: usize, amount: usize) {
        self.steps.push(kind as u64 | (first << 8 | second << 16 | amount << 24) as u64);
    }
}

impl Steps for Recorder<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn offer(&mut self, areas: &[Area]) -> bool {
        self.offered = areas.into();
        true
    }

    fn accept_offers(&mut self) -> Result<bool, Halted> {
        self.push(StepKind::Accept, 0, 0, 0);
        Ok(true)
    }

    /// Only uneven calls take notes, and they are recorded as even ones.
    fn note(&mut self, _: impl Iterator<Item = usize>) {}

    fn noted(&mut self, _: usize, _: usize) -> Result<usize, Halted> {
        Err(Halted)
    }

    fn combine(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    ) {
        let mut places = Vec::from_iter(sources);
        let sources = places.len();
        places.extend(targets);
        if bytes == 0 || places.len() == sources {
            return;
        }
        let mut left = usize::MAX;
        let words = Vec::from_iter(places.iter().map(|&Place { rank, area, mut offset }| {
            if matches!(area, Area::Input | Area::Output) {
                let (block, within) = ((self.blocks)(rank, area, offset / self.slice), offset % self.slice);
                (offset, left) = (block.start + within, left.min(block.len().saturating_sub(within)));
            }
            (offset << 8 | (area as usize * MAX_RANKS + rank)) as u64
        }));
        let kind = match how {
            Combine::Copy => StepKind::Copy,
            Combine::Reduce => StepKind::Reduce,
            Combine::Prefix => StepKind::Prefix,
        };
        self.push(kind, sources, places.len() - sources, bytes);
        self.steps.extend([left as u64].into_iter().chain(words));
        self.has_written = true;
    }

    fn signal(&mut self, stage: Stage) {
        let kind = if std::mem::take(&mut self.has_written) { StepKind::Release } else { StepKind::Signal };
        self.push(kind, 0, 0, stage as usize);
    }

    fn wait(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted> {
        if stage > self.reached && !ranks.is_empty() {
            self.reached = if ranks.len() == self.size { stage } else { self.reached };
            self.push(StepKind::Wait, ranks.start, ranks.end, stage as usize);
        }
        Ok(())
    }

    /// Different threads run the bodies side by side, so little is lost by waiting for all first.
    fn each_arrival(
        &mut self,
        ranks: Range<usize>,
        stage: Stage,
        mut body: impl FnMut(&mut Self, usize),
    ) -> Result<(), Halted> {
        self.wait(ranks.clone(), stage)?;
        let me = self.rank;
        ranks.filter(|&rank| rank != me).for_each(|rank| body(self, rank));
        Ok(())
    }

    fn fail(&mut self, _: Cause) -> Halted {
        Halted
    }
}
