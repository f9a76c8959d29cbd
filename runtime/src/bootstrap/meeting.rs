//! Start-up on one host: every rank connects to rank 0, which hands out the job's shared file.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Deadline, Identity, Message, TICK};
use symcoll_core::{Error, Result, Settings};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How long a start-up that has failed still answers callers, who try again every tick.
const LAST_CALL: Duration = Duration::from_millis(50);

/// Connections that may stay silent beside the job's own. Past that, the oldest is dropped.
const STRANGERS: usize = 32;

/// The connections among a job's ranks while it starts.
pub struct Meeting<'a> {
    identity: &'a Identity,
    deadline: Deadline<'a>,
    /// Rank 0 has a link to every other rank, and they have one to it.
    links: Vec<Link>,
}

struct Link {
    rank: usize,
    socket: OwnedFd,
}

impl<'a> Meeting<'a> {
    /// Waits for all ranks. Rank 0 makes a file with `create`, and every rank gets that file.
    pub fn join(
        identity: &'a Identity,
        settings: &'a Settings,
        create: impl FnOnce() -> Result<OwnedFd>,
    ) -> Result<(Self, OwnedFd)> {
        let mut meeting =
            Self { identity, deadline: Deadline::new(identity, settings), links: Vec::new() };
        let address = SocketAddrUnix::new_abstract_name(identity.socket_name().as_bytes())
            .map_err(|error| meeting.system(error))?;
        let listener = if identity.rank() == 0 { meeting.listen(&address)? } else { None };
        let file = match listener {
            Some(listener) => {
                let file = create();
                let mut callers = VecDeque::new();
                let file = meeting.admit(&listener, &mut callers).and(file);
                if let Err(error) = &file {
                    meeting.turn_away(&listener, callers, error);
                }
                // The name must be free before any rank can go on to its next job.
                drop(listener);
                meeting.announce(file.as_ref().map(|file| Some(file.as_fd())))?;
                file?
            }
            None => {
                meeting.connect(&address)?;
                // The kernel drops a file that there is no descriptor for. Rank 0 tells the others.
                let file = meeting.hear_all()?.ok_or_else(|| meeting.system(Errno::MFILE));
                if file.is_ok() { file? } else { meeting.agree(file)? }
            }
        };
        Ok((meeting, file))
    }

    /// Waits until every rank has an outcome. If one failed, all get its error.
    pub fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let first_error = outcome.as_ref().map(drop).map_err(Error::clone);
        if self.identity.rank() == 0 {
            let first_error = self.hear_all().and(first_error);
            self.announce(first_error.as_ref().map(|()| None))?;
        } else {
            // If rank 0 is gone, the next read says so, or says why.
            let _ = Message::Outcome(first_error).send(&self.links[0].socket, None);
            self.hear_all()?;
        }
        outcome
    }

    fn socket(&self) -> Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
            .map_err(|error| self.system(error))
    }

    /// Gives `None` if the name is taken. This rank then calls on its holder, so that both learn.
    fn listen(&self, address: &SocketAddrUnix) -> Result<Option<OwnedFd>> {
        let socket = self.socket()?;
        match net::bind(&socket, address).and_then(|()| net::listen(&socket, i32::MAX)) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(error) => Err(self.system(error)),
        }
    }

    fn connect(&mut self, address: &SocketAddrUnix) -> Result<()> {
        let socket = self.socket()?;
        while let Err(error) = net::connect(&socket, address) {
            if !matches!(error, Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) {
                return Err(self.system(error));
            }
            self.deadline.check_unlinked(&[0])?;
            self.deadline.pause();
        }
        if !is_same_user(&socket) {
            return Err(Error::Startup("another user's process holds this job's socket".into()));
        }
        let (rank, size) = (self.identity.rank(), self.identity.size());
        let hello = Message::Hello { version: VERSION.into(), proof: self.proof(), rank, size };
        // If rank 0 is gone, the next read says so, or says why.
        let _ = hello.send(&socket, None);
        self.links.push(Link { rank: 0, socket });
        self.deadline.is_linked = rank > 0;
        Ok(())
    }

    /// Tells the ranks that have called, or do so in a moment, why there will be no job.
    fn turn_away(&mut self, listener: &OwnedFd, callers: VecDeque<OwnedFd>, error: &Error) {
        let tell = |socket: OwnedFd| {
            if is_same_user(&socket) {
                let _ = Message::Outcome(Err(error.clone())).send(socket, None);
            }
        };
        std::mem::take(&mut self.links)
            .into_iter()
            .map(|link| link.socket)
            .chain(callers)
            .for_each(tell);
        let started = Instant::now();
        while started.elapsed() < LAST_CALL {
            readable([listener].into_iter());
            net::accept_with(listener, SocketFlags::CLOEXEC).into_iter().for_each(tell);
        }
    }

    /// Accepts connections until every rank has a link. `callers` have yet to say who they are.
    fn admit(&mut self, listener: &OwnedFd, callers: &mut VecDeque<OwnedFd>) -> Result<()> {
        let mut missing: Vec<_> = (1..self.identity.size()).collect();
        while !missing.is_empty() {
            self.deadline.check_unlinked(&missing)?;
            let links = self.links.iter().map(|link| &link.socket);
            let ready = readable(links.chain(&*callers).chain([listener]));
            let (links_ready, callers_ready) = ready.split_at(self.links.len());
            if let Some(broken) = links_ready.iter().position(|&ready| ready) {
                return Err(died(self.links[broken].rank));
            }
            for (socket, &ready) in std::mem::take(callers).into_iter().zip(callers_ready) {
                if ready {
                    self.greet(socket, &mut missing)?;
                } else {
                    callers.push_back(socket);
                }
            }
            match net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) if is_same_user(&socket) => callers.push_back(socket),
                Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => return Err(self.system(error)),
            }
            if callers.len() > missing.len() + STRANGERS {
                callers.pop_front();
            }
        }
        Ok(())
    }

    /// Reads a caller's first message, and makes it a link if it is one of this job's ranks.
    fn greet(&mut self, socket: OwnedFd, missing: &mut Vec<usize>) -> Result<()> {
        let Some((Message::Hello { version, proof, rank, size }, _)) = Message::receive(&socket)
        else {
            return Ok(());
        };
        if version != VERSION {
            let refusal = format!("rank 0 runs symcoll {VERSION}, and this rank another version");
            let _ = Message::Outcome(Err(Error::Startup(refusal))).send(&socket, None);
            return Ok(());
        }
        if proof != self.proof() {
            return Ok(());
        }
        self.links.push(Link { rank, socket });
        let expected = self.identity.size();
        if size != expected {
            return Err(Error::Startup(format!(
                "rank 0 expects {expected} ranks, but rank {rank} expects {size}"
            )));
        }
        // There is no telling which claimant belongs here, so neither does.
        let position = missing.binary_search(&rank).map_err(|_| {
            Error::Startup(format!("two processes claim rank {rank}: do two jobs share an id?"))
        })?;
        missing.remove(position);
        Ok(())
    }

    /// Tells every other rank the verdict, and returns it.
    fn announce(&self, first_error: Result<Option<BorrowedFd>, &Error>) -> Result<()> {
        let outcome = first_error.map(drop).map_err(Error::clone);
        let message = Message::Outcome(outcome.clone());
        for link in &self.links {
            // A rank that has died is found out by whoever next waits for it.
            let _ = message.send(&link.socket, first_error.unwrap_or_default());
        }
        outcome
    }

    /// Reads an outcome from every link, and returns the file that came with it, if any.
    fn hear_all(&mut self) -> Result<Option<OwnedFd>> {
        let mut silent: Vec<_> = (0..self.links.len()).collect();
        let mut file = None;
        while !silent.is_empty() {
            let ready = readable(silent.iter().map(|&link| &self.links[link].socket));
            for (link, ready) in std::mem::take(&mut silent).into_iter().zip(ready) {
                match ready.then(|| Message::receive(&self.links[link].socket)) {
                    None => silent.push(link),
                    Some(Some((Message::Outcome(outcome), attached))) => {
                        file = outcome.map(|()| attached)?;
                    }
                    Some(_) => return Err(died(self.links[link].rank)),
                }
            }
            if !silent.is_empty() {
                self.deadline
                    .check(&Vec::from_iter(silent.iter().map(|&at| self.links[at].rank)))?;
            }
        }
        Ok(file)
    }

    fn proof(&self) -> u128 {
        self.identity.digest("proof")
    }

    fn system(&self, error: Errno) -> Error {
        let rank = self.identity.rank();
        if matches!(error, Errno::MFILE | Errno::NFILE) {
            let needed = if rank == 0 { self.identity.size() + 2 } else { 2 };
            return Error::Exhausted(format!(
                "rank {rank} needs {needed} free file descriptors to start: raise `ulimit -n`"
            ));
        }
        Error::Startup(format!("rank {rank} cannot use its Unix socket: {error}"))
    }
}

fn died(rank: usize) -> Error {
    Error::Startup(format!("rank {rank} died or gave up"))
}

fn is_same_user(socket: &OwnedFd) -> bool {
    use nix::sys::socket::getsockopt;
    use nix::sys::socket::sockopt::PeerCredentials;
    getsockopt(socket, PeerCredentials)
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Waits one tick at most, and says which sockets have a message or have closed.
fn readable<'a>(sockets: impl Iterator<Item = &'a OwnedFd>) -> Vec<bool> {
    let mut polled: Vec<_> = sockets.map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN)).collect();
    // An interrupted poll reports nothing ready, and the caller comes round again.
    let _ = poll(&mut polled, TICK.as_millis() as u8);
    polled.iter().map(|fd| fd.any().unwrap_or(true)).collect()
}
