//! A job's secret id, and the proofs and names that are derived from it with HMAC-SHA-256.
//!
//! The message of each HMAC is a *purpose*: a tuple of a label and its fields, encoded by postcard.
//! Strings carry their length and each label has fixed field types, so no two purposes encode
//! alike.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::{env, fs};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use symcoll_core::{Error, Result};

/// The id that the ranks of one job share, and no other job has. It is also their password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobId(String);

/// An HMAC that shows knowledge of a [`JobId`]. Only [`JobId::verify`] can compare one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Proof([u8; 32]);

impl JobId {
    /// A new, unguessable id. One process makes it and passes its text to the others.
    pub fn random() -> Result<Self> {
        Ok(Self(format!("{:032x}", random()?)))
    }

    /// The id of the job whose public name is `label`. It is keyed with `SYMCOLL_SECRET`, or else
    /// with `~/.symcoll/secret`, which is created if it is missing.
    pub fn with_secret(label: &str) -> Result<Self> {
        let given = env::var("SYMCOLL_SECRET").ok().filter(|secret| !secret.trim().is_empty());
        let secret = given.map_or_else(stored_secret, Ok).map_err(|error| {
            Error::Startup(format!(
                "cannot use ~/.symcoll/secret, and SYMCOLL_SECRET is not set: {error}"
            ))
        })?;
        // The id is visible in the ranks' environments, so it must not reveal the secret.
        Ok(Self(secret.trim().into()).derive(("job", label)))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// 128 bits that depend on the id and on `purpose`, and that reveal neither.
    #[doc(hidden)]
    pub fn digest(&self, purpose: impl Serialize) -> u128 {
        u128::from_be_bytes(bytemuck::pod_read_unaligned(&self.prove(purpose).0[..16]))
    }

    /// A proof that the caller knows the id, valid only for `purpose`.
    #[doc(hidden)]
    pub fn prove(&self, purpose: impl Serialize) -> Proof {
        Proof(self.hmac(purpose).finalize().into_bytes().into())
    }

    /// Whether `proof` was made from this id for `purpose`. It compares in constant time.
    #[doc(hidden)]
    pub fn verify(&self, purpose: impl Serialize, proof: Proof) -> bool {
        self.hmac(purpose).verify_slice(&proof.0).is_ok()
    }

    /// A new id for `purpose`, from which this one cannot be recovered.
    pub(super) fn derive(&self, purpose: impl Serialize) -> Self {
        Self(format!("{:032x}", self.digest(purpose)))
    }

    /// A name in the abstract namespace of Unix sockets, which leaves no file behind.
    pub(super) fn socket_name(&self, purpose: impl Serialize) -> String {
        format!("symcoll/{:032x}", self.digest((purpose, nix::unistd::geteuid().as_raw())))
    }

    fn hmac(&self, purpose: impl Serialize) -> Hmac<Sha256> {
        let hmac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("any key length fits");
        hmac.chain_update(postcard::to_allocvec(&purpose).expect("a purpose is plain data"))
    }
}

impl From<String> for JobId {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// A bound Unix socket that carries no data. A process that can connect to it has the same host,
/// network namespace and user as its holder, so the two can share memory.
#[derive(Debug)]
pub struct LocalityProbe {
    _socket: UnixDatagram,
}

impl LocalityProbe {
    /// Binds the name for `purpose`, until the probe is dropped.
    pub fn new(job: &JobId, purpose: impl Serialize) -> io::Result<Self> {
        let address = SocketAddr::from_abstract_name(job.socket_name(purpose))?;
        Ok(Self { _socket: UnixDatagram::bind_addr(&address)? })
    }

    /// The probe that a launcher binds when `rank` exits, so that its peers stop waiting for it.
    pub fn exit_marker(job: &JobId, rank: usize) -> io::Result<Self> {
        Self::new(job, ("exited", rank))
    }

    /// Whether this process can reach the probe for `purpose`.
    pub fn is_bound(job: &JobId, purpose: impl Serialize) -> bool {
        let address = SocketAddr::from_abstract_name(job.socket_name(purpose));
        address.and_then(|address| UnixDatagram::unbound()?.connect_addr(&address)).is_ok()
    }
}

/// `~/.symcoll`, created for this user alone. Hosts with a shared home all see the same one.
pub(super) fn user_folder() -> io::Result<PathBuf> {
    let home = env::home_dir().ok_or_else(|| io::Error::other("there is no home folder"))?;
    let folder = home.join(".symcoll");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder).map(|()| folder)
}

/// 128 bits from the kernel's random number generator.
pub(super) fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Error::Startup(format!("cannot get random numbers: {error}")))?;
    Ok(u128::from_ne_bytes(bytes))
}

fn stored_secret() -> Result<String, Box<dyn std::error::Error>> {
    let path = user_folder()?.join("secret");
    if !path.exists() {
        // Ranks on several hosts may race here. Each writes a temporary file and hard-links it, and
        // the first link wins.
        let draft = path.with_extension(JobId::random()?.0);
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(JobId::random()?.0.as_bytes())?;
        // Closing sends the contents to an NFS server, before another host can see the link.
        drop(file);
        let _ = fs::hard_link(&draft, &path);
        fs::remove_file(draft)?;
    }
    let secret = fs::read_to_string(path)?;
    if secret.trim().is_empty() { Err("it is empty".into()) } else { Ok(secret) }
}
