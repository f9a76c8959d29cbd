//! The root gets the reduction of all the inputs.

use symcoll_core::steps::{Combine, Steps};

use crate::Outcome;
use crate::pattern::fold::Fold;
use crate::pattern::only;
use crate::select::Plan;

#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, root: usize, bytes: usize) -> Outcome {
    Fold { how: Combine::Reduce, receivers: only(root), bytes }.run(steps, plan)
}
