//! The opening and the close of a direct algorithm, which works on the callers' own buffers.

use std::ops::Range;

use symcoll_core::steps::{Area, DONE, POSTED, Steps};
use symcoll_core::{Algorithm, Halted};

use crate::Outcome;
use crate::select::Plan;

/// Offers `areas`, and says whether every rank did. If not, the call goes on staged.
///
/// A rank with ordinary memory knows the answer already, so it waits for nobody.
#[inline(always)]
pub fn open(steps: &mut impl Steps, plan: Plan, areas: &[Area]) -> Result<bool, Halted> {
    open_after(steps, plan, areas, |_| {})
}

/// [`open`], with something to `prepare` in this rank's buffers if it does offer them.
#[inline(always)]
pub fn open_after<S: Steps>(
    steps: &mut S,
    plan: Plan,
    areas: &[Area],
    prepare: impl FnOnce(&mut S),
) -> Result<bool, Halted> {
    if !(plan.direct && steps.offer(areas)) {
        return Ok(false);
    }
    prepare(steps);
    steps.signal(POSTED);
    steps.wait(0..steps.size(), POSTED)?;
    steps.accept_offers()
}

/// Says that this rank is done with its peers' buffers, and waits for the `users` of its own.
#[inline(always)]
pub fn close(steps: &mut impl Steps, users: Range<usize>) -> Outcome {
    steps.signal(DONE);
    steps.wait(users, DONE)?;
    Ok(Algorithm::Direct)
}
