//! The ways in which leaders move and combine their hosts' data.

use std::ops::Range;

use symcoll_core::Halted;
use symcoll_core::hosts::halves;
use symcoll_core::pieces::Piece;

use super::tree::{Junction, junctions};
use super::{Rank, Step, Tiers};
use crate::pattern::{only, others};

/// Where this leader keeps the share of some consecutive hosts.
pub type Shares<'a> = &'a dyn Fn(Range<usize>) -> Vec<Piece>;

impl<T: Tiers> Rank<'_, T> {
    pub(super) fn root_host(&self) -> Option<usize> {
        self.root.map(|root| self.hosts.host(root))
    }

    pub(super) fn junctions(&self) -> Vec<Junction> {
        junctions(self.host, self.hosts.count(), self.root_host())
    }

    /// Whether moving `bytes` at each level of the tree is no slower than `phases` of direct
    /// exchange, which move `direct` bytes in all.
    pub(super) fn prefers_tree(&self, bytes: usize, phases: usize, direct: usize) -> bool {
        let (hosts, overhead) = (self.hosts.count(), self.sizes.overhead);
        let depth = hosts.next_power_of_two().ilog2() as usize;
        depth * (overhead + bytes) <= (hosts - 1) * (phases * overhead + direct.div_ceil(hosts))
    }

    /// Folds every host's `partial` up the tree, in `home`, and returns where the total is.
    pub(super) fn fold_up(&mut self, mut partial: Piece, home: Piece) -> Result<Piece, Halted> {
        for Junction { to, from, .. } in self.junctions() {
            to.into_iter().try_for_each(|host| self.tiers.send(self.leader(host), &[partial]))?;
            if let Some(host) = from {
                self.tiers.receive_folded(self.leader(host), partial, home)?;
                partial = home;
            }
        }
        Ok(partial)
    }

    /// Sends each host its share of this one's partial result, and returns the total of the share
    /// that is this host's `own`. It is folded in the order of the tree.
    pub(super) fn fold_shares(&mut self, shares: Shares, own: Piece) -> Result<Piece, Halted> {
        for host in others(self.host, self.hosts.count()) {
            self.tiers.send(self.leader(host), &shares(only(host)))?;
        }
        self.total_of(0..self.hosts.count(), own)
    }

    fn total_of(&mut self, node: Range<usize>, own: Piece) -> Result<Piece, Halted> {
        if node == only(self.host) {
            return Ok(own);
        }
        if node.len() == 1 {
            let received = self.take(own.bytes);
            return self.tiers.receive(self.leader(node.start), &[received]).map(|()| received);
        }
        // Folding commutes, so a child that is one other host comes last, straight from its message.
        let [mut first, mut second] = halves(node);
        if second == only(self.host) {
            std::mem::swap(&mut first, &mut second);
        }
        let first = self.total_of(first, own)?;
        let total = if first == own { self.take(own.bytes) } else { first };
        if second.len() == 1 {
            self.tiers.receive_folded(self.leader(second.start), first, total)?;
        } else {
            let second = self.total_of(second, own)?;
            self.tiers.fold(first, second, total);
        }
        Ok(total)
    }

    /// Brings every host's share to the root's leader, or to all, through the tree.
    pub(super) fn gather_up(&mut self, shares: Shares) -> Step {
        for Junction { own, other, to, from } in self.junctions() {
            to.into_iter()
                .try_for_each(|host| self.tiers.send(self.leader(host), &shares(own.clone())))?;
            from.into_iter().try_for_each(|host| {
                self.tiers.receive(self.leader(host), &shares(other.clone()))
            })?;
        }
        Ok(())
    }

    /// The reverse of [`Self::gather_up`].
    pub(super) fn scatter_down(&mut self, shares: Shares) -> Step {
        for Junction { own, other, to, from } in self.junctions().into_iter().rev() {
            to.into_iter()
                .try_for_each(|host| self.tiers.receive(self.leader(host), &shares(own.clone())))?;
            from.into_iter()
                .try_for_each(|host| self.tiers.send(self.leader(host), &shares(other.clone())))?;
        }
        Ok(())
    }

    /// Sends this host's share straight to each other host that `wants` all the shares, and
    /// receives them if this one does.
    pub(super) fn gather_shares(&mut self, shares: Shares, wants: impl Fn(usize) -> bool) -> Step {
        let (me, hosts, own) = (self.host, self.hosts.count(), shares(only(self.host)));
        for host in others(me, hosts).filter(|&host| wants(host)) {
            self.tiers.send(self.leader(host), &own)?;
        }
        for host in others(me, hosts).rev().filter(|_| wants(me)) {
            self.tiers.receive(self.leader(host), &shares(only(host)))?;
        }
        Ok(())
    }

    /// Sends each host its share straight from the root.
    pub(super) fn scatter_shares(&mut self, shares: Shares) -> Step {
        match self.root.filter(|&root| root != self.rank) {
            Some(root) => self.tiers.receive(root, &shares(only(self.host))),
            None => others(self.host, self.hosts.count())
                .try_for_each(|host| self.tiers.send(self.leader(host), &shares(only(host)))),
        }
    }
}
