//! Start-up across hosts: the ranks meet at rank 0, find out which of them share a host, and connect.

mod address;
mod gathering;
mod listener;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::{Deserialize, Serialize};
use symcoll_core::topology::Topology;
use symcoll_core::{Error, Result, Settings, Transport};
use symcoll_runtime::bootstrap::{Identity, JobId, LocalityProbe, Venue};
use symcoll_runtime::{Group, Placement, TeamBytes};

use self::gathering::Gathering;
use self::listener::HandshakeListener;
use crate::keepalives::Keepalives;
use crate::libfabric::Endpoint;
use crate::node::Node;
use crate::server::Handle;
use crate::wire::Wire;

/// Some networks match only this many bits of a tag.
const TAG_BITS: u32 = 48;

/// How other hosts reach a rank.
#[derive(Serialize, Deserialize)]
struct PeerInfo {
    endpoint: Vec<u8>,
    protocol: u32,
    description: String,
    keepalive: SocketAddr,
    pid: u32,
}

/// What opens a lifeline.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConnectRequest {
    rank: u128,
    proof: u128,
}

/// The version of libfabric, and the provider that it has for loopback.
pub fn describe() -> Result<String> {
    Ok(Endpoint::open(Ipv4Addr::LOCALHOST.into(), 1)?.description())
}

/// Meets the other ranks, wherever they are, and returns the team of them all.
pub fn join(identity: &Identity, settings: Settings, team_bytes: TeamBytes) -> Result<Arc<Group>> {
    let (rank, size) = (identity.rank(), identity.size());
    let loopback = Venue { host: Some(Ipv4Addr::LOCALHOST.to_string()), ..Venue::default() };
    let mut gathering =
        Gathering::join(identity, identity.venue().unwrap_or(&loopback), &settings)?;
    let session = gathering.session.clone();
    let hosts = find_hosts(&mut gathering, rank, &settings)?;
    let placement = match hosts.count() {
        1 => None,
        _ => Some(connect(&mut gathering, (rank, size), &hosts, &settings)?),
    };
    let (host, settings) = (hosts.host(rank), settings.clone());
    let local = Identity::new(
        format!("{:x}", session.digest(("host", host))).into(),
        hosts.local_rank(rank),
        hosts.members(host).len(),
    )?;
    let world =
        symcoll_runtime::join(&local, settings, placement, team_bytes).map_err(
            |error| match error {
                Error::Startup(cause) if hosts.count() > 1 => Error::Startup(format!(
                    "among ranks {:?}, counted from 0: {cause}",
                    hosts.members(host)
                )),
                error => error,
            },
        );
    gathering.agree(world)
}

/// Equal host names do not prove shared memory. Seeing each other's Unix sockets does.
fn find_hosts(gathering: &mut Gathering, rank: usize, settings: &Settings) -> Result<Topology> {
    let session = gathering.session.clone();
    let shared = gathering.exchange(Ok(settings.shared().map(|setting| setting.1)))?;
    for (index, (name, _)) in settings.shared().into_iter().enumerate() {
        if let Some(other) = shared.iter().position(|values| values[index] != shared[0][index]) {
            return Err(Error::Setting(format!("{name} differs between ranks 0 and {other}")));
        }
    }
    let _probe = gathering.agree(
        LocalityProbe::new(&session, rank).map_err(|error| failed(rank, "a Unix socket", error)),
    )?;
    let is_near = |&other: &usize| {
        settings.transport == Transport::Auto && LocalityProbe::is_up(&session, other)
    };
    Ok(Topology::new(gathering.exchange(Ok((0..rank).find(is_near).unwrap_or(rank)))?))
}

fn connect(
    gathering: &mut Gathering,
    (rank, size): (usize, usize),
    hosts: &Topology,
    settings: &Settings,
) -> Result<Placement> {
    let open = |address: IpAddr| {
        let endpoint = Endpoint::open(address, size).map_err(|error| match error {
            Error::Startup(cause) => Error::Startup(format!("rank {rank}: {cause}")),
            error => error,
        })?;
        Ok((
            endpoint,
            HandshakeListener::open((address, 0).into())
                .map_err(|error| failed(rank, "a TCP port", error))?,
        ))
    };
    let opened =
        address::own(settings).map(|chosen| chosen.unwrap_or(gathering.address)).and_then(open);
    let (mut endpoint, listener) = gathering.agree(opened)?;
    let info = PeerInfo {
        endpoint: endpoint.name.clone(),
        protocol: endpoint.protocol(),
        description: endpoint.description(),
        keepalive: listener.address,
        pid: std::process::id(),
    };
    let peers = gathering.exchange(Ok(info))?;
    if let Some(other) = peers.iter().position(|info| info.protocol != peers[0].protocol) {
        let [one, two] = [0, other].map(|rank| &peers[rank].description);
        return Err(Error::Startup(format!(
            "rank 0 has {one}, but rank {other} has {two}: set FI_PROVIDER"
        )));
    }
    let introduced = peers
        .iter()
        .enumerate()
        .try_for_each(|(peer, info)| endpoint.introduce(peer, &info.endpoint));
    let sockets = keepalives(gathering, rank, hosts, &peers, listener, settings)?;
    let parts = Keepalives::new(sockets, settings.link_timeout)
        .and_then(|keepalives| Ok((keepalives, EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?)));
    let (keepalives, wakeup) = gathering
        .agree(introduced.and(parts.map_err(|error| failed(rank, "its connections", error))))?;

    let session = &gathering.session;
    let wire = Wire::new(
        endpoint,
        rank,
        (0..size).map(|peer| session.digest(("tag", peer)) as u64 >> (u64::BITS - TAG_BITS)),
        settings.link_timeout,
    );
    let node = Node::new(
        rank,
        settings.clone(),
        wire,
        keepalives,
        peers.iter().map(|info| info.pid).collect(),
        wakeup,
    );
    Ok(Placement { rank, hosts: hosts.clone(), network: Box::new(Handle::new(node)) })
}

/// Each rank calls the lower ones on other hosts. Their kernels answer, so nobody waits in a circle.
fn keepalives(
    gathering: &mut Gathering,
    rank: usize,
    hosts: &Topology,
    peers: &[PeerInfo],
    mut listener: HandshakeListener<ConnectRequest>,
    settings: &Settings,
) -> Result<Vec<Option<TcpStream>>> {
    let session: JobId = gathering.session.clone();
    let connect_request = |from: usize, to: usize| ConnectRequest {
        rank: from as u128,
        proof: session.digest(("lifeline", from, to)),
    };
    let is_remote = |&peer: &usize| hosts.host(peer) != hosts.host(rank);
    let mut sockets = Vec::from_iter(peers.iter().map(|_| None));
    let call = |peer: usize| {
        let address = peers[peer].keepalive;
        let called =
            TcpStream::connect_timeout(&address, settings.link_timeout).and_then(|mut socket| {
                socket.write_all(bytes_of(&connect_request(rank, peer))).map(|()| socket)
            });
        sockets[peer] = Some(called.map_err(|error| {
            failed(rank, &format!("a connection to rank {peer} at {address}"), error)
        })?);
        Ok(())
    };
    gathering.agree((0..rank).filter(is_remote).try_for_each(call))?;

    let mut missing = Vec::from_iter((rank..peers.len()).filter(is_remote));
    let mut answer = || {
        while !missing.is_empty() {
            gathering.deadline.check(&missing)?;
            for (socket, heard) in listener
                .listen(&[], missing.len())
                .map_err(|error| failed(rank, "its connections", error))?
            {
                let caller = missing
                    .extract_if(.., |&mut peer| {
                        bytes_of(&heard) == bytes_of(&connect_request(peer, rank))
                    })
                    .next();
                caller
                    .into_iter()
                    .zip([socket])
                    .for_each(|(peer, socket)| sockets[peer] = Some(socket));
            }
        }
        Ok(())
    };
    let answered = answer();
    gathering.agree(answered).map(|()| sockets)
}

fn failed(rank: usize, what: &str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(nix::libc::EMFILE | nix::libc::ENFILE) => Error::Exhausted(format!(
            "rank {rank} needs up to 2 file descriptors for each other rank: raise `ulimit -n`"
        )),
        _ => Error::Startup(format!("rank {rank} cannot open {what}: {error}")),
    }
}
