//! How the leaders move and reduce their hosts' data.

use std::ops::Range;

use symcoll_core::Halted;
use symcoll_core::topology::halves;

use super::rank::{Rank, Step};
use super::tree::{Level, levels};
use super::{Hierarchy, Slice};
use crate::ranks::{only, others};

/// Where this leader keeps the shards of some consecutive hosts.
pub type Shards<'a> = &'a dyn Fn(Range<usize>) -> Vec<Slice>;

impl<T: Hierarchy> Rank<'_, T> {
    pub fn root_host(&self) -> Option<usize> {
        self.root.map(|root| self.hosts.host(root))
    }

    pub fn levels(&self) -> Vec<Level> {
        levels(self.host, self.hosts.count(), self.root_host())
    }

    /// Whether moving `bytes` at each level of the tree is no slower than `phases` of direct
    /// exchange, which move `direct` bytes in all.
    pub fn prefers_tree(&self, bytes: usize, phases: usize, direct: usize) -> bool {
        let (hosts, overhead) = (self.hosts.count(), self.sizes.overhead);
        let depth = hosts.next_power_of_two().ilog2() as usize;
        depth * (overhead + bytes) <= (hosts - 1) * (phases * overhead + direct.div_ceil(hosts))
    }

    /// Sends `slices` to the leader of each of `hosts`.
    pub fn send_to(&mut self, hosts: impl IntoIterator<Item = usize>, slices: &[Slice]) {
        hosts.into_iter().for_each(|host| self.send(self.leader(host), slices));
    }

    /// Receives `slices` from the leader of `host`, if there is one.
    pub fn receive_from(&mut self, host: Option<usize>, slices: &[Slice]) -> Step {
        host.map_or(Ok(()), |host| self.receive(self.leader(host), slices))
    }

    /// Reduces every host's `partial` up the tree, into `room`, and returns where the total is.
    pub fn reduce_up(&mut self, mut partial: Slice, room: Slice) -> Result<Slice, Halted> {
        for Level { to, from, .. } in self.levels() {
            self.send_to(to, &[partial]);
            if let Some(host) = from {
                self.receive_reduced(self.leader(host), partial, room)?;
                partial = room;
            }
        }
        Ok(partial)
    }

    /// A reduce_scatter among the leaders. It returns the total of this host's `own` shard, which
    /// is reduced in the order of the tree.
    pub fn reduce_shards(&mut self, shards: Shards, own: Slice) -> Result<Slice, Halted> {
        self.send_shards(shards);
        self.total_of(0..self.hosts.count(), own)
    }

    fn send_shards(&mut self, shards: Shards) {
        others(self.host, self.hosts.count())
            .for_each(|host| self.send_to([host], &shards(only(host))));
    }

    fn total_of(&mut self, node: Range<usize>, own: Slice) -> Result<Slice, Halted> {
        if node == only(self.host) {
            return Ok(own);
        }
        if node.len() == 1 {
            let received = self.take(own.bytes);
            return self.receive(self.leader(node.start), &[received]).map(|()| received);
        }
        // Two operands commute. So a child that is one other host goes second, straight from its
        // inbox.
        let [mut first, mut second] = halves(node);
        if second == only(self.host) {
            std::mem::swap(&mut first, &mut second);
        }
        let first = self.total_of(first, own)?;
        let total = if first == own { self.take(own.bytes) } else { first };
        if second.len() == 1 {
            self.receive_reduced(self.leader(second.start), first, total)?;
        } else {
            let second = self.total_of(second, own)?;
            self.combine(first, second, total);
        }
        Ok(total)
    }

    /// Brings every host's shard to the root, or to all leaders, through the tree.
    pub fn gather_up(&mut self, shards: Shards) -> Step {
        self.levels().into_iter().try_for_each(|Level { own, other, to, from }| {
            self.send_to(to, &shards(own));
            self.receive_from(from, &shards(other))
        })
    }

    /// The reverse of [`Self::gather_up`], for a call that has a root.
    pub fn scatter_down(&mut self, shards: Shards) -> Step {
        for Level { own, other, to, from } in self.levels().into_iter().rev() {
            self.receive_from(to.first().copied(), &shards(own))?;
            self.send_to(from, &shards(other));
        }
        Ok(())
    }

    /// Sends this host's shard straight to each other host that `wants` all the shards, and
    /// receives them if this host does.
    pub fn gather_shards(&mut self, shards: Shards, wants: impl Fn(usize) -> bool) -> Step {
        let (me, hosts) = (self.host, self.hosts.count());
        self.send_to(others(me, hosts).filter(|&host| wants(host)), &shards(only(me)));
        let mut senders = others(me, hosts).rev().filter(|_| wants(me));
        senders.try_for_each(|host| self.receive(self.leader(host), &shards(only(host))))
    }

    /// Sends each host its shard straight from the root.
    pub fn scatter_shards(&mut self, shards: Shards) -> Step {
        if !self.is_root() {
            return self.receive_from(self.root_host(), &shards(only(self.host)));
        }
        self.send_shards(shards);
        Ok(())
    }
}
