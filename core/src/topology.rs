//! Which ranks of a team share a host, and the tree in which hosts combine their results.

use std::ops::Range;

/// A team's ranks by host. Hosts are numbered in the order of their lowest ranks, and a rank's
/// *local rank* is its place among those of its host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// By rank: its host and its local rank.
    places: Vec<(usize, usize)>,
    members: Vec<Vec<usize>>,
}

impl Topology {
    /// Ranks share a host if their `labels` are equal.
    pub fn new(labels: impl IntoIterator<Item = usize>) -> Self {
        let (mut known, mut members) = (std::collections::HashMap::new(), Vec::<Vec<usize>>::new());
        let place = |(rank, label)| {
            let host = *known.entry(label).or_insert(members.len());
            members.resize_with(members.len().max(host + 1), Vec::new);
            members[host].push(rank);
            (host, members[host].len() - 1)
        };
        Self { places: labels.into_iter().enumerate().map(place).collect(), members }
    }

    /// The number of hosts.
    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.places.len()
    }

    /// The host of `rank`.
    #[inline]
    pub fn host(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    /// The local rank of `rank`.
    #[inline]
    pub fn local_rank(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The ranks of `host`, by local rank.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The most ranks on one host.
    pub fn widest(&self) -> usize {
        self.members.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Whether each host's ranks are consecutive.
    pub fn are_consecutive(&self) -> bool {
        self.places.is_sorted()
    }
}

/// The two children of a node in the tree of hosts. The first has the odd one.
pub fn halves(hosts: Range<usize>) -> [Range<usize>; 2] {
    let middle = hosts.start + hosts.len().div_ceil(2);
    [hosts.start..middle, middle..hosts.end]
}
