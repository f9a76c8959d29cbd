//! The algorithms for ranks that all reach each other alike, as on one host.
//!
//! A *block* is one rank's part of a buffer, as the collective defines it. A *shard* is the part of
//! a buffer that an algorithm gives one rank to work on. A *chunk* is what one round moves. A
//! *direct* algorithm reads and writes the callers' own buffers, and a *staged* one goes through
//! inboxes.

mod broadcast;
mod direct;
mod pipeline;
mod reduce;
mod scatter;

use symcoll_core::Algorithm;
use symcoll_core::executor::{Combine, Executor, POSTED};

use self::broadcast::{Broadcasts, broadcast};
use self::reduce::Reduction;
use crate::blocks::{Even, Uneven};
use crate::ranks::only;
use crate::select::{Outcome, Plan};
use crate::{Call, Collective};

/// Runs this rank's part of `call`.
#[inline(always)]
pub fn run(executor: &mut impl Executor, call: &Call, plan: Plan) -> Outcome {
    let (bytes, size, element) = (call.bytes, executor.size(), call.dtype.size());
    let reduction = |how, receivers| Reduction { how, receivers, bytes };
    match call.collective {
        // Every rank polls every other's counter. The loads overlap, so this beats a tree on one
        // host.
        Collective::Barrier => {
            executor.signal(POSTED);
            executor.wait_until_all(0..size, POSTED).map(|()| Algorithm::OneShot)
        }
        Collective::Allreduce(_) => reduction(Combine::Reduce, 0..size).run(executor, plan),
        Collective::Reduce { root, .. } => {
            reduction(Combine::Reduce, only(root)).run(executor, plan)
        }
        Collective::Scan(_) => reduction(Combine::Prefix, 0..size).run(executor, plan),
        Collective::Broadcast { root } => broadcast(executor, plan, root, bytes),
        Collective::Allgather => {
            Broadcasts::gather(size, 0..size, &Even(bytes)).run(executor, plan)
        }
        Collective::Allgatherv(counts) => {
            Broadcasts::gather(size, 0..size, &Uneven::new(counts, element)).run(executor, plan)
        }
        Collective::Gather { root } => {
            Broadcasts::gather(size, only(root), &Even(bytes)).run(executor, plan)
        }
        Collective::Scatter { root } => scatter::scatter(executor, plan, root, bytes),
        Collective::Alltoall => scatter::alltoall(executor, plan, bytes),
        Collective::Alltoallv { send, receive } => {
            scatter::alltoallv(executor, plan, call.dtype, send, receive)
        }
        Collective::ReduceScatter(_) => reduce::reduce_scatter(executor, plan, &Even(bytes)),
        Collective::ReduceScatterv(_, counts) => {
            reduce::reduce_scatter(executor, plan, &Uneven::new(counts, element))
        }
    }
}
