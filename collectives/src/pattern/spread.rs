//! Each sender has one block, and every receiver gets a copy of it.

use std::ops::Range;

use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::{Combine, Steps};

use super::{direct, pipeline, when};
use crate::Outcome;
use crate::blocks::{Blocks, piece};
use crate::select::Plan;

/// Who sends, who receives, and where each sender's block goes in a receiver's output.
pub struct Spread<'a, B> {
    pub senders: Range<usize>,
    pub receivers: Range<usize>,
    pub blocks: &'a B,
}

impl<B: Blocks> Spread<'_, B> {
    /// Every rank sends. It reads its block once, and writes it straight to all the outputs.
    #[inline(always)]
    pub fn run(self, steps: &mut impl Steps, plan: Plan) -> Outcome {
        if !direct::open(steps, plan, &[Output])? {
            return self.staged(steps, plan);
        }
        let me = steps.rank();
        let block = self.blocks.of(me);
        let outputs = self.receivers.clone().map(|rank| Output.at(rank, block.start));
        steps.combine(Combine::Copy, [Input.at(me, 0)], outputs, block.len());
        direct::close(steps, when(self.receivers.contains(&me), self.senders))
    }

    /// A sender stages its block tile by tile, and receivers take the tiles as they arrive.
    #[inline(always)]
    pub fn staged<S: Steps>(self, steps: &mut S, plan: Plan) -> Outcome {
        let me = steps.rank();
        let (sends, receives) = (self.senders.contains(&me), self.receivers.contains(&me));
        let own = self.blocks.of(me);
        pipeline::run(
            steps,
            (pipeline::tiles(self.blocks.longest(), plan.tile), plan.tile),
            when(sends, self.receivers),
            #[inline(always)]
            |steps, slot| {
                let part = piece(0..own.len(), plan.tile, slot.tile);
                steps.copy(Input.at(me, part.start), slot.at(me, 0), part.len());
            },
            #[inline(always)]
            |steps, slot| {
                if sends && receives {
                    let part = piece(own.clone(), plan.tile, slot.tile);
                    let source = Input.at(me, part.start - own.start);
                    steps.copy(source, Output.at(me, part.start), part.len());
                }
                let senders = when(receives, self.senders.clone());
                steps.each_arrival(
                    senders,
                    slot.filled(),
                    #[inline(always)]
                    |steps, sender| {
                        let part = piece(self.blocks.of(sender), plan.tile, slot.tile);
                        steps.copy(slot.at(sender, 0), Output.at(me, part.start), part.len());
                    },
                )
            },
        )
    }
}
