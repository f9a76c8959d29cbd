//! Every rank gets the root's input.

use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::{Combine, Steps};

use crate::Outcome;
use crate::blocks::{Whole, piece, share_length};
use crate::pattern::spread::Spread;
use crate::pattern::{direct, only};
use crate::select::Plan;

/// On symmetric memory the root has no more work than the others: each rank reads its share of
/// the root's input once, and writes it to all the outputs.
#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, root: usize, bytes: usize) -> Outcome {
    let size = steps.size();
    if !direct::open(steps, plan, &[Input, Output])? {
        let spread = Spread { senders: only(root), receivers: 0..size, blocks: &Whole(bytes) };
        return spread.staged(steps, plan);
    }
    let share = piece(0..bytes, share_length(bytes, size), steps.rank());
    let outputs = (0..size).map(|rank| Output.at(rank, share.start));
    steps.combine(Combine::Copy, [Input.at(root, share.start)], outputs, share.len());
    direct::close(steps, 0..size)
}
