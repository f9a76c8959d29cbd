//! Every rank gets the reduction of all the inputs.

use symcoll_core::steps::{Combine, Steps};

use crate::Outcome;
use crate::pattern::fold::Fold;
use crate::select::Plan;

#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, bytes: usize) -> Outcome {
    Fold { how: Combine::Reduce, receivers: 0..steps.size(), bytes }.run(steps, plan)
}
