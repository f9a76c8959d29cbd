//! Which leaders exchange messages at each level of the binary tree of hosts.

use std::ops::Range;

use symcoll_core::topology::halves;

/// What one host does at a node of the tree, as results flow up it.
pub struct Level {
    /// The hosts of the subtree that it is in, and those of the sibling subtree.
    pub own: Range<usize>,
    pub other: Range<usize>,
    /// The hosts to which it sends its own subtree's data, and the host that sends it the
    /// sibling's.
    pub to: Vec<usize>,
    pub from: Option<usize>,
}

/// The levels of `host`, from the leaves up. Results flow to the `root` host, or else to all hosts.
pub fn levels(host: usize, hosts: usize, root: Option<usize>) -> Vec<Level> {
    let representative =
        |child: &Range<usize>| root.filter(|root| child.contains(root)).unwrap_or(child.start);
    let (mut node, mut levels) = (0..hosts, Vec::new());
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
            Some(_) if host == representative(&node) => (Vec::new(), Some(representative(&other))),
            Some(_) if host == representative(&own) => (vec![representative(&other)], None),
            Some(_) => (Vec::new(), None),
        };
        node = own.clone();
        levels.insert(0, Level { own, other, to, from });
    }
    levels
}
