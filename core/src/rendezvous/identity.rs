//! Who a rank is, and the socket names that follow from it.

use std::hash::Hash;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use siphasher::sip128::{Hasher128, SipHasher24};

use crate::limits::MAX_RANKS;
use crate::{Error, Result};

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

    /// Socket names are public, so each use of the id gets an unrelated one-way digest.
    pub(super) fn digest(&self, purpose: impl Hash) -> u128 {
        let mut hasher = SipHasher24::new();
        (&self.0, nix::unistd::geteuid().as_raw(), purpose).hash(&mut hasher);
        hasher.finish128().as_u128()
    }

    /// An abstract name, which leaves no file behind.
    fn socket_name(&self, purpose: impl Hash) -> String {
        format!("symcoll/{:032x}", self.digest(purpose))
    }

    fn tombstone_address(&self, rank: usize) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(self.socket_name(("exited", rank)))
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
        Ok(Self { job, round: 0, rank, size })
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

    /// Whether the launcher has put up a [`Tombstone`] for `rank`.
    pub(super) fn has_exited(&self, rank: usize) -> bool {
        let probe = || UnixDatagram::unbound()?.connect_addr(&self.job.tombstone_address(rank)?);
        probe().is_ok()
    }
}

/// A launcher's notice that a rank has exited, for peers that would wait for it to join.
#[derive(Debug)]
pub struct Tombstone {
    _name: UnixDatagram,
}

impl Tombstone {
    /// Puts up the notice, until it is dropped.
    pub fn new(job: &JobId, rank: usize) -> io::Result<Self> {
        Ok(Self { _name: UnixDatagram::bind_addr(&job.tombstone_address(rank)?)? })
    }
}
