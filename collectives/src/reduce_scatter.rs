//! Each rank gets its block of the reduction of all the inputs.

use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::{Combine, Steps};

use crate::Outcome;
use crate::blocks::{Blocks, piece};
use crate::pattern::deal::Lanes;
use crate::pattern::{direct, fold};
use crate::select::Plan;

/// A rank reduces its own block in one pass: straight from the inputs, or else out of the lanes.
#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, blocks: &impl Blocks) -> Outcome {
    let (me, size) = (steps.rank(), steps.size());
    let own = blocks.of(me);
    if direct::open(steps, plan, &[Input])? {
        let inputs = (0..size).map(|rank| Input.at(rank, own.start));
        steps.combine(Combine::Reduce, inputs, [Output.at(me, 0)], own.len());
        return direct::close(steps, 0..size);
    }
    let lanes = Lanes::new(plan, blocks.longest());
    lanes.run(
        steps,
        true,
        blocks,
        #[inline(always)]
        |steps, slot| {
            let part = piece(own.clone(), lanes.length, slot.tile);
            steps.wait(0..size, slot.filled())?;
            let inputs = fold::inputs(0..size, me, part.start, |rank| lanes.at(slot, rank, me));
            steps.combine(
                Combine::Reduce,
                inputs,
                [Output.at(me, part.start - own.start)],
                part.len(),
            );
            Ok(())
        },
    )
}
