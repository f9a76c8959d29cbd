//! Where rank 0 listens during the start-up of a job that may span hosts.

use std::str::FromStr;
use symcoll_core::{Error, Result};

/// Where rank 0 listens: `host` or `host:port`, with an IPv6 address in brackets if it has a port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Venue {
    /// Without one, rank 0 writes its address to a file in `~/.symcoll`.
    pub host: Option<String>,
    /// Without one, the port is derived from the job's name.
    pub port: Option<u16>,
    /// The job's public name, which tells it from other jobs and does not reveal its secret.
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
            _ => Err(Error::Setting(format!("expected HOST or HOST:PORT, not {text:?}"))),
        }
    }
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
