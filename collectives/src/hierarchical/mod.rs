//! Collectives across hosts: within each host, between hosts, and within each host again.
//!
//! The parts within a host are the flat algorithms. Between hosts, one *leader* on each does the
//! puts, so a host sends its data once however many ranks it has. For a small call the leaders
//! follow a binary tree of hosts. For a large one each host owns a *shard*, which it exchanges
//! directly with every other host. A long buffer goes chunk by chunk, so that scratch memory stays
//! bounded.

mod alltoall;
mod copies;
mod leaders;
mod rank;
mod reductions;
mod slice;
mod tree;

use symcoll_core::Halted;
use symcoll_core::topology::Topology;

use self::rank::Rank;
pub use self::rank::{Convert, Hierarchy, Sizes};
pub use self::slice::Slice;
use crate::blocks::{Even, Uneven};
use crate::{Call, Collective};

/// Runs this rank's part of `call`.
pub fn run(
    executor: &mut impl Hierarchy,
    hosts: &Topology,
    call: &Call,
    sizes: Sizes,
) -> Result<(), Halted> {
    let mut me = Rank::new(executor, hosts, call, sizes);
    let (bytes, uneven) = (call.bytes, |counts| Uneven::new(counts, call.dtype.size()));
    match call.collective {
        Collective::Barrier | Collective::Allreduce(_) | Collective::Reduce { .. } => {
            me.reduce(bytes)
        }
        Collective::ReduceScatter(_) => me.reduce_scatter(&Even(bytes)),
        Collective::ReduceScatterv(_, counts) => me.reduce_scatter(&uneven(counts)),
        Collective::Scan(_) => me.scan(bytes),
        Collective::Broadcast { .. } => me.broadcast(bytes),
        Collective::Allgather | Collective::Gather { .. } => me.gather(&Even(bytes)),
        Collective::Allgatherv(counts) => me.gather(&uneven(counts)),
        Collective::Scatter { .. } => me.scatter(&Even(bytes)),
        Collective::Alltoall => me.alltoall(bytes),
        Collective::Alltoallv { send, receive } => me.exchange(&uneven(send), &uneven(receive)),
    }
}
