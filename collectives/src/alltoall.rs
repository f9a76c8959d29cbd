//! Block `j` of rank `i`'s input becomes block `i` of rank `j`'s output.

use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::{POSTED, Steps};
use symcoll_core::{Cause, DType, Halted};

use crate::Outcome;
use crate::blocks::{Blocks, Even, Uneven};
use crate::pattern::deal::Lanes;
use crate::pattern::{direct, others};
use crate::select::Plan;

/// Every block has `block` bytes.
#[inline(always)]
pub fn even(steps: &mut impl Steps, plan: Plan, block: usize) -> Outcome {
    let blocks = Even(block);
    if direct::open(steps, plan, &[Output])? {
        let start = steps.rank() * block;
        return push(steps, &blocks, |_, _| Ok(start));
    }
    Lanes::new(plan, block).exchange(steps, 0..steps.size(), &blocks, &blocks)
}

/// A rank knows only its own counts. So it first notes where it wants each block and how long the
/// longest is, and each sender checks that against what it has.
pub fn uneven(
    steps: &mut impl Steps,
    plan: Plan,
    dtype: DType,
    send: &[usize],
    receive: &[usize],
) -> Outcome {
    let (me, size) = (steps.rank(), steps.size());
    let (sent, received) = (Uneven::new(send, dtype.size()), Uneven::new(receive, dtype.size()));
    steps.note(received.bounds.iter().copied().chain([received.longest()]));
    let offered = plan.direct && steps.offer(&[Output]);
    steps.signal(POSTED);
    steps.wait(0..size, POSTED)?;

    let mut longest = 0;
    for (receiver, count) in send.iter().enumerate() {
        let room = (steps.noted(receiver, me + 1)? - steps.noted(receiver, me)?) / dtype.size();
        if room != *count {
            return Err(steps.fail(Cause::uneven_pair(dtype, (me, *count), (receiver, room))));
        }
        longest = longest.max(steps.noted(receiver, size + 1)?);
    }
    if offered && steps.accept_offers()? {
        return push(steps, &sent, |steps, receiver| steps.noted(receiver, me));
    }
    Lanes::new(plan, longest).exchange(steps, 0..size, &sent, &received)
}

/// Copies each block straight into its receiver's output, at `start`.
#[inline(always)]
fn push<S: Steps>(
    steps: &mut S,
    sent: &impl Blocks,
    start: impl Fn(&mut S, usize) -> Result<usize, Halted>,
) -> Outcome {
    let (me, size) = (steps.rank(), steps.size());
    for receiver in others(me, size).chain([me]) {
        let (start, block) = (start(steps, receiver)?, sent.of(receiver));
        steps.copy(Input.at(me, block.start), Output.at(receiver, start), block.len());
    }
    direct::close(steps, 0..size)
}
