//! Every rank gets every rank's block.

use symcoll_core::steps::Steps;

use crate::Outcome;
use crate::blocks::Blocks;
use crate::pattern::spread::Spread;
use crate::select::Plan;

#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, blocks: &impl Blocks) -> Outcome {
    let all = 0..steps.size();
    Spread { senders: all.clone(), receivers: all, blocks }.run(steps, plan)
}
