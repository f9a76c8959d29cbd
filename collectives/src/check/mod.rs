//! Proves the shipped algorithms right for one layout of ranks on hosts.
//!
//! Each rank's calls of the primitives are recorded as a *trace*, and the traces are then played
//! once against a model of memory. One play is a proof, because control flow never depends on
//! payload and each counter has one writer and only grows: the same waits pair with the same
//! signals in every real run. The play finds
//!
//! - a *deadlock*, if ranks remain and none can move;
//! - a *race*, if two accesses to a byte, one a write, are not ordered by signals and waits;
//! - a *wrong result*, if an output byte does not come from the right inputs in the right order.

mod play;
mod record;
mod scenario;
mod shadow_memory;
mod suite;
mod value;

use symcoll_core::topology::Topology;

pub use self::play::Cost;
use self::play::{Inboxes, play};
pub use self::scenario::{Memory, Scenario, Violation};
pub use self::suite::{Case, cases};

/// Proves that the ranks on `hosts` can make `calls` one after another, wherever inboxes live. A
/// large team is played only with the CPU's inboxes, which give the cost.
pub fn prove(hosts: &Topology, calls: &[Scenario]) -> Result<Cost, Violation> {
    let traces = record::record(hosts, calls)?;
    for inboxes in
        [Inboxes::Sender, Inboxes::Receiver].into_iter().filter(|_| hosts.size() <= suite::LARGE)
    {
        play(hosts, calls, &traces, inboxes)?;
    }
    play(hosts, calls, &traces, Inboxes::SenderWithSwaps)
}

#[cfg(test)]
mod tests;
