//! Each sender has a different block for every rank.
//!
//! A sender's slot has one *lane* for each other rank, which carries that rank's block in pieces.

use std::ops::Range;

use symcoll_core::Halted;
use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::{LINE, Place, Steps};

use super::pipeline::{self, Slot};
use super::{others, when};
use crate::Outcome;
use crate::blocks::{Blocks, piece};
use crate::select::Plan;

/// The lanes of one call.
#[derive(Clone, Copy)]
pub struct Lanes {
    /// Bytes in a piece. Small blocks lie close together, so they take few cache lines.
    pub length: usize,
    tiles: usize,
    tile_bytes: usize,
}

impl Lanes {
    /// Lanes for blocks of up to `longest` bytes, on any rank.
    #[inline(always)]
    pub fn new(plan: Plan, longest: usize) -> Self {
        let packed = if longest < LINE { longest } else { longest.next_multiple_of(LINE) };
        let tiles = pipeline::tiles(longest, plan.piece);
        Self { length: packed.min(plan.piece), tiles, tile_bytes: plan.tile }
    }

    /// Where `sender` stages its piece for `receiver`.
    #[inline(always)]
    pub fn at(self, slot: Slot, sender: usize, receiver: usize) -> Place {
        slot.at(sender, (receiver - usize::from(receiver > sender)) * self.length)
    }

    /// Stages the `blocks` of this rank's input if it `sends`, and calls `drain` for each round.
    #[inline(always)]
    pub fn run<S: Steps>(
        self,
        steps: &mut S,
        sends: bool,
        blocks: &impl Blocks,
        drain: impl FnMut(&mut S, Slot) -> Result<(), Halted>,
    ) -> Outcome {
        let (me, size) = (steps.rank(), steps.size());
        pipeline::run(
            steps,
            (self.tiles, self.tile_bytes),
            when(sends, 0..size),
            #[inline(always)]
            |steps, slot| {
                for peer in others(me, size) {
                    let part = piece(blocks.of(peer), self.length, slot.tile);
                    steps.copy(Input.at(me, part.start), self.at(slot, me, peer), part.len());
                }
            },
            drain,
        )
    }

    /// Moves the `sent` blocks of the `senders` to the `received` blocks of every rank.
    #[inline(always)]
    pub fn exchange(
        self,
        steps: &mut impl Steps,
        senders: Range<usize>,
        sent: &impl Blocks,
        received: &impl Blocks,
    ) -> Outcome {
        let me = steps.rank();
        let sends = senders.contains(&me);
        self.run(
            steps,
            sends,
            sent,
            #[inline(always)]
            |steps, slot| {
                let part = |block| piece(block, self.length, slot.tile);
                if sends {
                    let (source, target) = (part(sent.of(me)), part(received.of(me)));
                    steps.copy(
                        Input.at(me, source.start),
                        Output.at(me, target.start),
                        source.len(),
                    );
                }
                steps.each_arrival(
                    senders.clone(),
                    slot.filled(),
                    #[inline(always)]
                    |steps, sender| {
                        let target = part(received.of(sender));
                        steps.copy(
                            self.at(slot, sender, me),
                            Output.at(me, target.start),
                            target.len(),
                        );
                    },
                )
            },
        )
    }
}
