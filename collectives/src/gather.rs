//! The root gets every rank's block.

use symcoll_core::steps::Steps;

use crate::Outcome;
use crate::blocks::Even;
use crate::pattern::only;
use crate::pattern::spread::Spread;
use crate::select::Plan;

#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, root: usize, block: usize) -> Outcome {
    Spread { senders: 0..steps.size(), receivers: only(root), blocks: &Even(block) }
        .run(steps, plan)
}
