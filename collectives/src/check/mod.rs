//! Proves the shipped algorithms right for one configuration.
//!
//! Each rank's steps are recorded, and then played once against a model of memory. One play is a
//! proof, because control flow never depends on payload and every counter has one writer and only
//! grows: the same waits pair with the same signals in every real run. The play finds
//!
//! - a *deadlock*, if ranks remain and none can move;
//! - a *race*, if two accesses to a byte, one a write, are not ordered by signals and waits;
//! - a *wrong result*, if an output byte does not come from the right inputs in rank order.

pub mod across;
mod play;
mod record;
mod scenario;
mod shadow;
mod suite;

pub use scenario::{Memory, Scenario};
pub use suite::{Case, cases};

use self::record::Script;

/// What is wrong with an algorithm.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    /// Ranks wait for each other.
    #[error("deadlock: {0}")]
    Deadlock(String),
    /// Two accesses are unordered.
    #[error("race: {0}")]
    Race(String),
    /// An output is wrong, an input was changed, or a step is out of bounds.
    #[error("wrong result: {0}")]
    Wrong(String),
}

/// What the busiest rank does in a sequence of calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Copies, reductions and waits.
    pub steps: usize,
    /// Signals.
    pub signals: usize,
    /// Bytes that come to a rank from its peers, whichever side copies them.
    pub bytes: usize,
}

/// Proves that `size` ranks can make `calls` one after another.
pub fn prove(size: usize, calls: &[Scenario]) -> Result<Cost, Flaw> {
    play::play(calls, &Script::record(size, calls)?)
}

#[cfg(test)]
mod tests;
