//! The TCP addresses at which rank 0 listens, and at which the other ranks look for it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::{fs, io};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use symcoll_core::{Error, Result, Settings};

use super::Identity;
use super::job_id::user_folder;

/// The ports that are derived from a job's name. They lie below the kernel's ephemeral range.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
/// How many of them a job tries, in case other programs hold some.
const TRIES: usize = 6;

/// The address of the interface that `SYMCOLL_INTERFACE` names, if it is set.
pub fn configured_address(settings: &Settings) -> Result<Option<IpAddr>> {
    let Some(wanted) = &settings.interface else { return Ok(None) };
    let all = interfaces();
    let found = all.iter().find(|(name, address)| name == wanted || wanted.parse() == Ok(*address));
    found.map(|(_, address)| Some(*address)).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|(name, address)| format!("{name} ({address})")));
        Error::Setting(format!("SYMCOLL_INTERFACE={wanted:?}: this host has {}", known.join(", ")))
    })
}

/// The configured address, or else this host's first that is not loopback, or else loopback.
pub(super) fn outward(settings: &Settings) -> Result<IpAddr> {
    let first = || interfaces().into_iter().map(|it| it.1).min_by_key(IpAddr::is_loopback);
    let address = configured_address(settings)?.or_else(first);
    address.ok_or_else(|| Error::Startup("this host has no network interface".into()))
}

/// The interfaces that are up, IPv4 first. Link-local addresses are left out, as they need a scope.
fn interfaces() -> Vec<(String, IpAddr)> {
    let usable = |InterfaceAddress { interface_name, flags, address, .. }| {
        let is_bound = flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING);
        let v4 = address?.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        let v6 =
            address?.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        is_bound.then_some((interface_name, v4.or(v6.map(IpAddr::V6))?))
    };
    let mut found = Vec::from_iter(getifaddrs().into_iter().flatten().filter_map(usable));
    found.sort_by_key(|(_, address)| address.is_ipv6());
    found
}

/// The addresses at which rank 0 may listen, in the order in which it tries them. It is `None` if
/// the venue names no host, and the ranks use an [`AddressFile`]. Without a venue they use loopback.
pub(super) fn candidates(
    identity: &Identity,
    settings: &Settings,
) -> Option<Result<Vec<SocketAddr>>> {
    let host = identity.venue().map_or(Some("127.0.0.1"), |venue| venue.host.as_deref())?;
    let derived =
        |turn| PORTS.start + (identity.public_name() >> (16 * turn)) as u16 % PORTS.len() as u16;
    let port = identity.venue().and_then(|venue| venue.port);
    let ports = port.map_or_else(|| (0..TRIES).map(derived).collect(), |port| vec![port]);
    Some(
        resolve(host, settings).map(|ip| ports.into_iter().map(|port| (ip, port).into()).collect()),
    )
}

fn resolve(host: &str, settings: &Settings) -> Result<IpAddr> {
    let address = (host, 0).to_socket_addrs().and_then(|all| {
        let first = all.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6);
        first.ok_or_else(|| io::Error::other("it has no address"))
    });
    match address {
        Err(error) => Err(Error::Startup(format!("cannot find rank 0's host {host:?}: {error}"))),
        // Some systems map their own host name to loopback, which no other host can reach.
        Ok(ip) if ip.is_loopback() && host != "localhost" && host.parse::<IpAddr>().is_err() => {
            outward(settings)
        }
        Ok(ip) => Ok(ip),
    }
}

/// A file in `~/.symcoll` with rank 0's address, for launchers that do not say where rank 0 is.
pub(super) struct AddressFile(PathBuf);

impl AddressFile {
    /// Writes the file. Dropping the result removes it.
    pub fn write(identity: &Identity, address: SocketAddr) -> io::Result<Self> {
        let file = Self(user_folder()?.join(Self::name(identity)));
        fs::write(&file.0, format!("{address}\n")).map(|()| file)
    }

    /// The address, once its whole line is there. This lists the folder, because NFS caches a failed
    /// look-up by name and would go on hiding the new file.
    pub fn read(identity: &Identity) -> Option<SocketAddr> {
        let (mut entries, name) = (fs::read_dir(user_folder().ok()?).ok()?, Self::name(identity));
        let entry = entries.find_map(|entry| entry.ok().filter(|it| it.file_name() == *name))?;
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
