//! The upper layer of symcoll: each collective, written once over [`Steps`].
//!
//! A collective's file says who sends what to whom, and hands that to one of the patterns that
//! move it. [`select`] is the one table that picks among a pattern's algorithms, and [`check`]
//! proves the result. Where a team spans hosts, [`across`] joins these calls over the network.

#![forbid(unsafe_code)]

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod blocks;
mod broadcast;
mod call;
mod gather;
mod pattern;
mod reduce;
mod reduce_scatter;
mod scan;
mod scatter;

pub mod across;
pub mod check;
pub mod mailbox;
pub mod select;

use symcoll_core::steps::Steps;
use symcoll_core::{Algorithm, Halted};

pub use call::{Call, Collective, Lengths, Needs};

use crate::blocks::{Even, Uneven};
use crate::select::Plan;

/// The algorithm that ran, or word that the team has failed.
pub type Outcome = Result<Algorithm, Halted>;

/// Runs this rank's part of `call`.
#[inline(always)]
pub fn run(steps: &mut impl Steps, call: &Call, plan: Plan) -> Outcome {
    let (bytes, element) = (call.bytes, call.dtype.size());
    match call.collective {
        Collective::Barrier => barrier::run(steps),
        Collective::Allreduce(_) => allreduce::run(steps, plan, bytes),
        Collective::Broadcast { root } => broadcast::run(steps, plan, root, bytes),
        Collective::Alltoall => alltoall::even(steps, plan, bytes),
        Collective::Alltoallv { send, receive } => {
            alltoall::uneven(steps, plan, call.dtype, send, receive)
        }
        Collective::Allgather => allgather::run(steps, plan, &Even(bytes)),
        Collective::Allgatherv(counts) => {
            allgather::run(steps, plan, &Uneven::new(counts, element))
        }
        Collective::ReduceScatter(_) => reduce_scatter::run(steps, plan, &Even(bytes)),
        Collective::ReduceScatterv(_, counts) => {
            reduce_scatter::run(steps, plan, &Uneven::new(counts, element))
        }
        Collective::Reduce { root, .. } => reduce::run(steps, plan, root, bytes),
        Collective::Gather { root } => gather::run(steps, plan, root, bytes),
        Collective::Scatter { root } => scatter::run(steps, plan, root, bytes),
        Collective::Scan(_) => scan::run(steps, plan, bytes),
    }
}
