//! The choice between a host team and a device team.

use std::sync::Arc;

use super::devices::{Devices, RawStream};
use crate::{Context, Result, Team};

/// Where a call runs. Collectives need a `Target<Team>`, and one-sided calls a `Target<Context>`.
pub enum Target<'a, H = Context> {
    /// In host memory. The call blocks.
    Host(&'a H),
    /// In device memory. The call is put on the stream.
    Device(&'a Arc<Devices>, RawStream),
}

impl<'a> Target<'a, Team> {
    /// The same target, for one-sided calls.
    #[inline(always)]
    pub fn context(&self) -> Target<'a> {
        match *self {
            Self::Host(team) => Target::Host(team),
            Self::Device(team, stream) => Target::Device(team, stream),
        }
    }
}

impl Target<'_> {
    /// This rank's number, and the number of ranks.
    #[inline(always)]
    pub fn rank_and_size(&self) -> (usize, usize) {
        match self {
            Self::Host(team) => (team.rank(), team.size()),
            Self::Device(team, _) => (team.rank(), team.size()),
        }
    }

    /// Fails the team on every member.
    pub fn abort(&self, reason: &str) {
        match self {
            Self::Host(team) => team.abort(reason),
            Self::Device(team, _) => team.abort(reason),
        }
    }

    /// Waits for the stream, if there is one, and reports the team's failure.
    pub fn synchronize(&self) -> Result<()> {
        match *self {
            Self::Host(team) => team.check(),
            Self::Device(team, stream) => team.synchronize(&team.borrow(stream)),
        }
    }

    /// Calls `order`, which is [`Context::fence`] or [`Context::quiet`]. A stream is already in
    /// order.
    #[inline(always)]
    pub fn order(&self, order: impl FnOnce(&Context) -> Result<()>) -> Result<()> {
        match self {
            Self::Host(team) => order(team),
            Self::Device(team, _) => team.check(),
        }
    }
}
