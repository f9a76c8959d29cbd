//! The two syncs around a direct algorithm: one to exchange buffer descriptors, and one to say that
//! the peers' buffers are no longer in use.

use std::ops::Range;

use symcoll_core::executor::{Area, DONE, Executor, POSTED};
use symcoll_core::{Algorithm, Halted};

use crate::select::{Outcome, Plan};

/// Publishes `areas`, and returns whether every rank did. If not, the call goes on staged.
///
/// A rank whose buffers are ordinary memory knows the answer already, so it does not wait.
#[inline(always)]
pub fn open(executor: &mut impl Executor, plan: Plan, areas: &[Area]) -> Result<bool, Halted> {
    if plan.direct && executor.publish(areas) { sync(executor) } else { Ok(false) }
}

/// The rest of [`open`], for a rank that has published its buffers.
#[inline(always)]
pub fn sync(executor: &mut impl Executor) -> Result<bool, Halted> {
    executor.signal(POSTED);
    executor.wait_until_all(0..executor.size(), POSTED)?;
    executor.all_published()
}

/// Signals that this rank is done with its peers' buffers, and waits for the `users` of its own.
#[inline(always)]
pub fn close(executor: &mut impl Executor, users: Range<usize>) -> Outcome {
    executor.signal(DONE);
    executor.wait_until_all(users, DONE).map(|()| Algorithm::Direct)
}
