//! Who a rank is, and the socket names that follow from it.

use std::hash::Hash;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use siphasher::sip128::{Hasher128, SipHasher24};

use super::Venue;
use symcoll_core::limits::MAX_RANKS;
use symcoll_core::{Error, Result};

/// What the ranks of one job share, and no other job has. It is also their password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobId(String);

impl JobId {
    /// A new, unguessable id. One process makes it and passes its text to the others.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::Startup(format!("cannot make a job id: {error}")))?;
        Ok(Self(format!("{:032x}", u128::from_ne_bytes(bytes))))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Names are public, so each use of the id gets an unrelated one-way digest.
    pub fn digest(&self, purpose: impl Hash) -> u128 {
        let mut hasher = SipHasher24::new();
        (&self.0, purpose).hash(&mut hasher);
        hasher.finish128().as_u128()
    }

    /// An abstract name, which leaves no file behind.
    fn socket_name(&self, purpose: impl Hash) -> String {
        format!("symcoll/{:032x}", self.digest((nix::unistd::geteuid().as_raw(), purpose)))
    }
}

impl From<String> for JobId {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// One rank of one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub(super) job: JobId,
    /// How many worlds this process has joined under the same id before.
    pub(super) round: u64,
    rank: usize,
    size: usize,
    venue: Option<Venue>,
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
        Ok(Self { job, round: 0, rank, size, venue: None })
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
        self.job.socket_name(("meeting", self.round))
    }

    /// Lets the job span hosts. Rank 0 listens at `venue`, which is an address of its own host.
    ///
    /// Whoever knows the job's id can then join it from the network, so the id must be unguessable.
    pub fn across_hosts(self, venue: Venue) -> Self {
        Self { venue: Some(venue), ..self }
    }

    /// Where the job meets, if it may span hosts.
    pub fn venue(&self) -> Option<&Venue> {
        self.venue.as_ref()
    }

    /// A one-way digest of the job's id, which differs for each world that the job starts.
    pub fn digest(&self, purpose: impl Hash) -> u128 {
        self.job.digest((purpose, self.round))
    }

    /// A name for this world that ranks agree on even if their secrets differ, where that is possible.
    pub fn public_name(&self) -> u128 {
        let label = self.venue.as_ref().and_then(|venue| venue.label.clone());
        label.map_or_else(|| self.job.clone(), JobId::from).digest(("name", self.round))
    }

    /// Whether the launcher has put up a [`LocalityProbe::tombstone`] for `rank`.
    pub(super) fn has_exited(&self, rank: usize) -> bool {
        LocalityProbe::is_up(&self.job, ("exited", rank))
    }
}

/// A name that only processes which could share memory with its holder can see, until it is dropped.
#[derive(Debug)]
pub struct LocalityProbe {
    _name: UnixDatagram,
}

impl LocalityProbe {
    /// Puts one up.
    pub fn new(job: &JobId, purpose: impl Hash) -> io::Result<Self> {
        Ok(Self {
            _name: UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(
                job.socket_name(purpose),
            )?)?,
        })
    }

    /// A launcher's notice that a rank has exited, for peers that would wait for it to join.
    pub fn tombstone(job: &JobId, rank: usize) -> io::Result<Self> {
        Self::new(job, ("exited", rank))
    }

    /// Whether this process can see one.
    pub fn is_up(job: &JobId, purpose: impl Hash) -> bool {
        let address = SocketAddr::from_abstract_name(job.socket_name(purpose));
        address.and_then(|address| UnixDatagram::unbound()?.connect_addr(&address)).is_ok()
    }
}
