//! Who speaks to whom in the tree of hosts.

use std::ops::Range;

use symcoll_core::hosts::halves;

/// What one host does at a node of the tree, as results flow up it.
pub struct Junction {
    /// The child that it is in, and the other.
    pub own: Range<usize>,
    pub other: Range<usize>,
    /// The hosts to which it sends what its own child has, and the one that sends it the other's.
    pub to: Vec<usize>,
    pub from: Option<usize>,
}

/// The junctions of `host`, from the bottom. Results flow to the `root` host, or else to all.
pub fn junctions(host: usize, hosts: usize, root: Option<usize>) -> Vec<Junction> {
    let speaker =
        |child: &Range<usize>| root.filter(|root| child.contains(root)).unwrap_or(child.start);
    let (mut node, mut junctions) = (0..hosts, Vec::new());
    while node.len() > 1 {
        let [left, right] = halves(node.clone());
        let (own, other) = if left.contains(&host) { (left, right) } else { (right, left) };
        let place = host - own.start;
        let (to, from) = match root {
            // The children differ by one host at most, so nobody sends more than twice.
            None => (
                other.clone().skip(place).step_by(own.len()).collect(),
                Some(other.start + place % other.len()),
            ),
            Some(_) if host == speaker(&node) => (Vec::new(), Some(speaker(&other))),
            Some(_) if host == speaker(&own) => (vec![speaker(&other)], None),
            Some(_) => (Vec::new(), None),
        };
        node = own.clone();
        junctions.insert(0, Junction { own, other, to, from });
    }
    junctions
}
