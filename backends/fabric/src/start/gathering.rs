//! The connections from every rank to rank 0 while a job starts, through which they tell each other things.
//!
//! The job's id never travels. Each side proves that it knows the id by a digest of the other's nonce.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use symcoll_core::{Error, Result, Settings};
use symcoll_runtime::bootstrap::{Deadline, Identity, JobId, TICK, Venue};

use super::address::{self, AddressFile};
use super::failed;
use super::listener::HandshakeListener;

const MAGIC: u128 = u128::from_le_bytes(*b"symcoll meeting\n");
/// How long a caller gives one address to show that it is rank 0's, before it tries the next.
const ATTEMPT: Duration = Duration::from_millis(500);
/// More than the largest job's ranks tell each other at once.
const MAX_BYTES: u32 = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Challenge {
    magic: u128,
    name: u128,
    nonce: u128,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    magic: u128,
    version: u128,
    nonce: u128,
    rank: u64,
    size: u64,
    proof: u128,
}

pub struct Gathering<'a> {
    identity: &'a Identity,
    pub deadline: Deadline<'a>,
    /// Rank 0 has a link to every other rank, and they have one to it. Each is with its rank.
    links: Vec<(usize, TcpStream)>,
    /// This rank's address on those links.
    pub address: IpAddr,
    /// A secret of this world alone.
    pub session: JobId,
}

impl<'a> Gathering<'a> {
    pub fn join(identity: &'a Identity, venue: &Venue, settings: &'a Settings) -> Result<Self> {
        let (deadline, address) = (Deadline::new(identity, settings), [0; 4].into());
        let mut gathering =
            Self { identity, deadline, links: Vec::new(), address, session: JobId::random()? };
        let own = gathering.session.digest("nonce");
        let candidates =
            || venue.host.as_ref().map(|host| address::candidates(identity, venue, host, settings));
        let nonce = if identity.rank() == 0 {
            let anywhere = || Ok(vec![(address::outward(settings)?, 0).into()]);
            let admitted =
                gathering.admit(&candidates().unwrap_or_else(anywhere)?, venue.host.is_none(), own);
            admitted.inspect_err(|error| gathering.tell_all(&Err::<(), _>(error))).map(|()| own)?
        } else {
            gathering.call(candidates, venue.port.is_some(), own)?
        };
        gathering.session = format!("{:x}", identity.digest(("session", nonce))).into();
        Ok(gathering)
    }

    /// Gives every rank every rank's value, or else the first error.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: Result<T>) -> Result<Vec<T>> {
        if self.identity.rank() > 0 {
            self.tell_all(&own);
            return self.hear(0);
        }
        let others = Vec::from_iter((0..self.links.len()).map(|link| self.hear(link)));
        let all = [own].into_iter().chain(others).collect();
        self.tell_all(&all);
        all
    }

    /// Waits until every rank has an outcome. If one failed, all get its error.
    pub fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.exchange(outcome.as_ref().map(drop).map_err(Error::clone)).and(outcome)
    }

    fn admit(
        &mut self,
        candidates: &[SocketAddr],
        posts_address_file: bool,
        nonce: u128,
    ) -> Result<()> {
        let (identity, size) = (self.identity, self.identity.size());
        let open = |&address: &SocketAddr| HandshakeListener::<Hello>::open(address);
        let opened = open(&candidates[0])
            .or_else(|error| candidates[1..].iter().flat_map(open).next().ok_or(error));
        let mut listener = opened.map_err(|error| {
            failed(0, &format!("{}, where the ranks meet", candidates[0]), error)
        })?;
        self.address = listener.address.ip();
        let _address_file = posts_address_file
            .then(|| AddressFile::post(identity, listener.address))
            .transpose()
            .map_err(|error| failed(0, "a file in ~/.symcoll", error))?;
        let (challenge, mut missing) = (
            Challenge { magic: MAGIC, name: identity.public_name(), nonce },
            Vec::from_iter(1..size),
        );
        while !missing.is_empty() {
            self.deadline.check_unlinked(&missing)?;
            for (socket, hello) in listener
                .listen(bytes_of(&challenge), missing.len())
                .map_err(|error| failed(0, "its connections", error))?
            {
                let refusal = match hello {
                    Hello { magic: MAGIC, version, .. } if version != own_version() => {
                        "rank 0 runs another version of symcoll"
                    }
                    Hello { magic: MAGIC, proof, .. } if proof == self.proof(&hello, nonce) => "",
                    Hello { magic: MAGIC, .. } => {
                        "rank 0 has another secret: give every host the same SYMCOLL_SECRET, or the same ~/.symcoll/secret"
                    }
                    _ => continue,
                };
                if !refusal.is_empty() {
                    tell(&socket, &Err::<(), _>(Error::Startup(refusal.into())));
                    continue;
                }
                let rank = hello.rank as usize;
                prepare(&socket).map_err(|error| failed(0, "its connections", error))?;
                tell(&socket, &Ok::<_, Error>(identity.digest(("welcome", nonce, hello.nonce))));
                self.links.push((rank, socket));
                if hello.size != size as u64 {
                    return Err(Error::Startup(format!(
                        "rank 0 expects {size} ranks, but rank {rank} expects {}",
                        hello.size
                    )));
                }
                let claimed = |_| {
                    Error::Startup(format!(
                        "two processes claim rank {rank}: do two jobs share an id?"
                    ))
                };
                missing.remove(missing.binary_search(&rank).map_err(claimed)?);
            }
        }
        self.links.sort_by_key(|link| link.0);
        Ok(())
    }

    /// Returns rank 0's nonce. Other jobs may be at the candidates, unless `is_exact`.
    fn call(
        &mut self,
        candidates: impl Fn() -> Option<Result<Vec<SocketAddr>>>,
        is_exact: bool,
        nonce: u128,
    ) -> Result<u128> {
        let identity = self.identity;
        let greeted = |address: &SocketAddr| {
            let (mut socket, mut challenge) =
                (TcpStream::connect_timeout(address, ATTEMPT).ok()?, Challenge::zeroed());
            socket
                .set_read_timeout(Some(ATTEMPT))
                .and_then(|()| socket.read_exact(bytes_of_mut(&mut challenge)))
                .ok()?;
            (challenge.magic == MAGIC && (is_exact || challenge.name == identity.public_name()))
                .then_some((socket, challenge.nonce))
        };
        let (mut socket, theirs) = loop {
            // Rank 0's name may not exist until its host has started.
            let addresses =
                candidates().unwrap_or_else(|| Ok(Vec::from_iter(AddressFile::read(identity))));
            if let Some(found) = addresses.iter().flatten().find_map(greeted) {
                break found;
            }
            self.deadline.check_unlinked(&[0]).map_err(|error| {
                let Error::Startup(cause) = error else { return error };
                Error::Startup(match addresses.as_deref() {
                    Ok([address, ..]) => format!("{cause}; it looked at {address}"),
                    Ok([]) => format!(
                        "{cause}; if the hosts share no home folder, set SYMCOLL_RENDEZVOUS"
                    ),
                    Err(unknown) => format!("{cause}; {unknown}"),
                })
            })?;
            self.deadline.pause();
        };
        let (rank, size) = (identity.rank() as u64, identity.size() as u64);
        let mut hello = Hello { magic: MAGIC, version: own_version(), nonce, rank, size, proof: 0 };
        hello.proof = self.proof(&hello, theirs);
        let said = prepare(&socket)
            .and_then(|()| socket.write_all(bytes_of(&hello)))
            .and_then(|()| socket.local_addr());
        self.address =
            said.map_err(|error| failed(identity.rank(), "its connection to rank 0", error))?.ip();
        self.links.push((0, socket));
        self.deadline.is_linked = true;
        let is_genuine = self.hear::<u128>(0)? == identity.digest(("welcome", theirs, nonce));
        is_genuine.then_some(theirs).ok_or_else(|| {
            Error::Startup("a process without the job's secret is in rank 0's place".into())
        })
    }

    fn proof(&self, hello: &Hello, nonce: u128) -> u128 {
        self.identity.digest(("hello", nonce, hello.nonce, hello.rank, hello.size))
    }

    fn tell_all(&self, message: &impl Serialize) {
        self.links.iter().for_each(|link| tell(&link.1, message));
    }

    fn hear<T: DeserializeOwned>(&mut self, link: usize) -> Result<T> {
        let (rank, socket) = &mut self.links[link];
        let gone = || Error::Startup(format!("rank {rank} died or gave up"));
        let mut fill = |mut rest: &mut [u8]| {
            while !rest.is_empty() {
                match socket.read(rest) {
                    Ok(read @ 1..) => rest = &mut rest[read..],
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::WouldBlock | ErrorKind::Interrupted
                        ) =>
                    {
                        self.deadline.check(&[*rank])?
                    }
                    _ => return Err(gone()),
                }
            }
            Ok(())
        };
        let mut length = 0u32;
        fill(bytes_of_mut(&mut length))?;
        let mut bytes = vec![0; length.min(MAX_BYTES) as usize];
        fill(&mut bytes)?;
        postcard::from_bytes::<Result<T>>(&bytes).map_err(|_| gone())?
    }
}

fn own_version() -> u128 {
    JobId::from(env!("CARGO_PKG_VERSION").to_owned()).digest(())
}

fn prepare(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(20 * ATTEMPT))?;
    socket.set_read_timeout(Some(TICK))
}

/// A rank that has died is found out by whoever next listens for it.
fn tell(mut socket: &TcpStream, message: &impl Serialize) {
    let bytes = postcard::to_allocvec(message).unwrap_or_default();
    let _ = socket.write_all(&[bytes_of(&(bytes.len() as u32)), &bytes].concat());
}
