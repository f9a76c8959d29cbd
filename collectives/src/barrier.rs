//! No rank leaves before all have entered.

use symcoll_core::Algorithm;
use symcoll_core::steps::{POSTED, Steps};

use crate::Outcome;

/// Each rank watches every other's signature. The reads overlap, so this beats a tree on one host.
#[inline(always)]
pub fn run(steps: &mut impl Steps) -> Outcome {
    steps.signal(POSTED);
    steps.wait(0..steps.size(), POSTED)?;
    Ok(Algorithm::OneShot)
}
