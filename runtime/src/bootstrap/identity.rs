//! Which rank of which job a process is.

use symcoll_core::limits::MAX_RANKS;
use symcoll_core::{Error, Result};

use super::{JobId, LocalityProbe, Venue};

/// One rank of one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub(super) job: JobId,
    /// Tells apart the bootstraps that share a job id: a process's successive worlds, and the
    /// hosts of one world.
    pub(super) instance: u128,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) venue: Option<Venue>,
}

impl Identity {
    /// Rank `rank` of the `size` ranks that share `job`.
    pub fn new(job: JobId, rank: usize, size: usize) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::Invalid(format!("a job has 1 to {MAX_RANKS} ranks, not {size}")));
        }
        if rank >= size {
            return Err(Error::Invalid(format!("there is no rank {rank} in a job of {size}")));
        }
        Ok(Self { job, instance: 0, rank, size, venue: None })
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The abstract Unix socket on which rank 0 listens during start-up.
    pub fn socket_name(&self) -> String {
        self.job.socket_name(("bootstrap", self.instance))
    }

    /// Lets the job span hosts. Rank 0 listens at `venue`, which is an address of its own host.
    ///
    /// Whoever knows the job's id can then join it from the network, so the id must be unguessable.
    pub fn across_hosts(self, venue: Venue) -> Self {
        Self { venue: Some(venue), ..self }
    }

    /// Where rank 0 listens, if the job may span hosts.
    pub fn venue(&self) -> Option<&Venue> {
        self.venue.as_ref()
    }

    /// A name for this world that may be published. Under a launcher it does not depend on the
    /// secret, so a rank with the wrong secret still finds rank 0, which tells it what is wrong.
    pub(super) fn public_name(&self) -> u128 {
        let label = self.venue.as_ref().and_then(|venue| venue.label.clone());
        label.map_or_else(|| self.job.clone(), JobId::from).digest(("name", self.instance))
    }

    /// Whether the launcher has bound a [`LocalityProbe::exit_marker`] for `rank`.
    pub(super) fn has_exited(&self, rank: usize) -> bool {
        LocalityProbe::is_bound(&self.job, ("exited", rank))
    }
}
