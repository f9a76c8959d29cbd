//! Each rank gets its block of the root's input.

use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::Steps;

use crate::Outcome;
use crate::blocks::{Even, Whole};
use crate::pattern::deal::Lanes;
use crate::pattern::{direct, only, when};
use crate::select::Plan;

#[inline(always)]
pub fn run(steps: &mut impl Steps, plan: Plan, root: usize, block: usize) -> Outcome {
    if !direct::open(steps, plan, &[Input])? {
        return Lanes::new(plan, block).exchange(steps, only(root), &Even(block), &Whole(block));
    }
    let me = steps.rank();
    steps.copy(Input.at(root, me * block), Output.at(me, 0), block);
    direct::close(steps, when(me == root, 0..steps.size()))
}
