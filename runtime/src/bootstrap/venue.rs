//! Where the ranks of a job that may span hosts meet, and the secret that admits them.

use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::str::FromStr;
use std::{env, fs};

use super::JobId;
use symcoll_core::{Error, Result};

/// Where rank 0 listens: `host` or `host:port`, with an IPv6 address in brackets if it has a port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Venue {
    /// With none, rank 0 leaves its address in the user's [`folder`].
    pub host: Option<String>,
    /// With none, it takes one that follows from the job.
    pub port: Option<u16>,
    /// What tells the job from others without giving its secret away.
    pub label: Option<String>,
}

impl FromStr for Venue {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let host = host.trim().trim_matches(['[', ']']);
        let port = port.map(|port| port.trim().parse::<std::num::NonZeroU16>()).transpose();
        match port {
            Ok(port) if !host.is_empty() && !host.contains([' ', '/']) => {
                Ok(Self { host: Some(host.into()), port: port.map(Into::into), label: None })
            }
            _ => {
                Err(Error::Setting(format!("expected HOST or HOST:PORT to meet at, not {text:?}")))
            }
        }
    }
}

/// A folder that only this user can read, and that a shared home carries to every host.
pub fn folder() -> io::Result<PathBuf> {
    let home = env::home_dir().ok_or_else(|| io::Error::other("there is no home folder"))?;
    let folder = home.join(".symcoll");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder).map(|()| folder)
}

impl JobId {
    /// The id of the job that anyone may know as `label`, made unguessable by `SYMCOLL_SECRET`, or
    /// else by the user's secret file, which is created if need be.
    pub fn with_secret(label: &str) -> Result<Self> {
        let given = env::var("SYMCOLL_SECRET").ok().filter(|secret| !secret.trim().is_empty());
        let secret = given.map_or_else(stored_secret, Ok).map_err(|error| {
            Error::Startup(format!(
                "cannot use ~/.symcoll/secret, and SYMCOLL_SECRET is not set: {error}"
            ))
        })?;
        // The id shows in the ranks' environments, and must not give away other jobs' ids.
        Ok(format!("{:032x}", Self::from(secret.trim().to_owned()).digest(label)).into())
    }
}

fn stored_secret() -> io::Result<String> {
    let file = folder()?.join("secret");
    if !file.exists() {
        // Of ranks that race, on any host, the first to link its draft wins.
        let [name, secret] =
            [JobId::random(), JobId::random()].map(|id| id.map_err(io::Error::other));
        let draft = file.with_extension(name?.as_str());
        let mut options = fs::File::options();
        options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?
            .write_all(secret?.as_str().as_bytes())?;
        let _ = fs::hard_link(&draft, &file);
        fs::remove_file(draft)?;
    }
    Some(fs::read_to_string(file)?)
        .filter(|secret| !secret.trim().is_empty())
        .ok_or_else(|| io::Error::other("it is empty"))
}

/// The first host of a Slurm list such as `gpu[03-09,12]-ib,login1`.
pub(super) fn first_in_list(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some(at) = rest.find(['[', ',']).filter(|&at| rest[at..].starts_with('[')) {
        let (numbers, after) = rest[at + 1..].split_once(']').unwrap_or((&rest[at + 1..], ""));
        host.extend([&rest[..at]].into_iter().chain(numbers.split(['-', ',']).next()));
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let parts =
            |text: &str| text.parse::<Venue>().ok().map(|venue| (venue.host.unwrap(), venue.port));
        for (text, host, port) in [
            (" node1:29500\r\n", "node1", Some(29500)),
            ("10.0.0.1", "10.0.0.1", None),
            ("[::1]:7", "::1", Some(7)),
            ("fe80::1", "fe80::1", None),
        ] {
            assert_eq!(parts(text), Some((host.into(), port)));
        }
        assert!(
            ["", ":5", "a:", "a:0", "a:70000", "tcp://a:5", "a b"]
                .map(parts)
                .iter()
                .all(Option::is_none)
        );
    }

    #[test]
    fn a_slurm_list_starts_with_rank_zero_s_host() {
        for (list, first) in [
            ("a", "a"),
            ("a,b[1-2]", "a"),
            ("gpu[03-09,12]-ib,x", "gpu03-ib"),
            ("r[2,4]n[07-08]", "r2n07"),
        ] {
            assert_eq!(first_in_list(list), first);
        }
    }
}
