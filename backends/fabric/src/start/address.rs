//! Where rank 0 listens, and where the others look for it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::{fs, io};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use symcoll_core::{Error, Result, Settings};
use symcoll_runtime::bootstrap::{Identity, Venue, folder};

/// Ports that follow from a job lie below those that the kernel hands out.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
/// How many of them a job tries.
const TRIES: usize = 6;

/// The address of the interface that the settings name, if they do.
pub fn own(settings: &Settings) -> Result<Option<IpAddr>> {
    let find = |wanted: &String| {
        let found = interfaces()
            .into_iter()
            .find(|(name, address)| name == wanted || wanted.parse() == Ok(*address));
        let known = || {
            Vec::from_iter(
                interfaces().into_iter().map(|(name, address)| format!("{name} ({address})")),
            )
            .join(", ")
        };
        found.map(|found| found.1).ok_or_else(|| {
            Error::Setting(format!("SYMCOLL_INTERFACE={wanted:?}: this host has {}", known()))
        })
    };
    settings.interface.as_ref().map(find).transpose()
}

/// That, or else the first that leads to other hosts.
pub fn outward(settings: &Settings) -> Result<IpAddr> {
    let first =
        || interfaces().into_iter().map(|interface| interface.1).min_by_key(IpAddr::is_loopback);
    own(settings)?
        .or_else(first)
        .ok_or_else(|| Error::Startup("this host has no network interface".into()))
}

/// Those that are up, IPv4 first. A link-local address would need its interface named.
fn interfaces() -> Vec<(String, IpAddr)> {
    let up = getifaddrs().into_iter().flatten().filter(|interface| {
        interface.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING)
    });
    let mut found = Vec::from_iter(up.filter_map(|interface| {
        let address = interface.address?;
        let routable =
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        Some((
            interface.interface_name,
            address.as_sockaddr_in().map(|v4| v4.ip().into()).or(routable.map(IpAddr::V6))?,
        ))
    }));
    found.sort_by_key(|interface| interface.1.is_ipv6());
    found
}

/// The addresses at which rank 0 may be, in the order in which it tries them.
pub fn candidates(
    identity: &Identity,
    venue: &Venue,
    host: &str,
    settings: &Settings,
) -> Result<Vec<SocketAddr>> {
    let unknown = |cause: &dyn std::fmt::Display| {
        Error::Startup(format!("cannot find rank 0's host {host:?}: {cause}"))
    };
    let resolved =
        (host, 0).to_socket_addrs().map_err(|error| unknown(&error))?.map(|address| address.ip());
    let mut address =
        resolved.min_by_key(IpAddr::is_ipv6).ok_or_else(|| unknown(&"it has no address"))?;
    // Some systems give their own name a loopback address, which no other host can reach.
    if address.is_loopback() && host != "localhost" && host.parse::<IpAddr>().is_err() {
        address = outward(settings)?;
    }
    let derived = |turn: usize| {
        PORTS.start + (identity.public_name() >> (16 * turn)) as u16 % PORTS.len() as u16
    };
    let ports = venue.port.map_or_else(|| (0..TRIES).map(derived).collect(), |port| vec![port]);
    Ok(ports.into_iter().map(|port| (address, port).into()).collect())
}

/// Rank 0's address in the user's folder, for launchers that do not say where it is.
pub struct AddressFile(PathBuf);

impl AddressFile {
    /// Puts it there until it is dropped.
    pub fn post(identity: &Identity, address: SocketAddr) -> io::Result<Self> {
        let address_file = Self(folder()?.join(Self::name(identity)));
        fs::write(&address_file.0, format!("{address}\n")).map(|()| address_file)
    }

    /// Listing the folder shows a new file that a network file system would go on denying.
    pub fn read(identity: &Identity) -> Option<SocketAddr> {
        let entry = fs::read_dir(folder().ok()?)
            .ok()?
            .flatten()
            .find(|entry| entry.file_name() == *Self::name(identity))?;
        fs::read_to_string(entry.path()).ok()?.strip_suffix('\n')?.parse().ok()
    }

    fn name(identity: &Identity) -> String {
        format!("job-{:032x}", identity.public_name())
    }
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
