//! Broadcast, gather and scatter across hosts.

use std::ops::Range;

use symcoll_core::executor::Area::{self, Input, Output};

use super::rank::{Rank, Step};
use super::slice::clip;
use super::{Hierarchy, Slice};
use crate::blocks::{Blocks, nth_part};

/// One slice of every rank's block, packed in scratch memory host by host.
pub struct Packed {
    pub whole: Slice,
    /// By rank.
    pub slices: Vec<Slice>,
    /// Where each host's shard starts within the whole, and then where the last one ends.
    bounds: Vec<usize>,
}

impl Packed {
    pub fn shard(&self, hosts: Range<usize>) -> Slice {
        self.whole.part(self.bounds[hosts.start]..self.bounds[hosts.end])
    }
}

impl<T: Hierarchy> Rank<'_, T> {
    /// A short chunk goes down the tree. A long one is scattered to the leaders, who then allgather
    /// it, so that the root sends each byte only once.
    pub fn broadcast(&mut self, bytes: usize) -> Step {
        let is_small = self.prefers_tree(bytes, 2, 2 * bytes);
        self.each_chunk(bytes, self.chunk_length(is_small), |me, chunk| {
            let output = Slice::new(Output, chunk.clone());
            let held = if me.is_root() { Slice::new(Input, chunk) } else { output };
            if me.leads() && is_small {
                me.scatter_down(&|_| vec![held])?;
            } else if me.leads() {
                let (length, root) = (me.shard_length(held.bytes, 1), me.root_host());
                let shards = &|hosts: Range<usize>| {
                    vec![held.part(nth_part(0..held.bytes, length, hosts.start))]
                };
                me.scatter_shards(shards)?;
                me.gather_shards(shards, |host| Some(host) != root)?;
            }
            me.broadcast_on_host(held, output)
        })
    }

    pub fn gather(&mut self, blocks: &impl Blocks) -> Step {
        let own = 0..blocks.of(self.rank).len();
        self.each_chunk(blocks.longest(), self.slice_length(1), |me, chunk| {
            let targets = me.in_blocks(Output, blocks, &chunk);
            me.gather_chunk(Slice::new(Input, clip(own.clone(), &chunk)), &targets)
        })
    }

    /// Copies each rank's `own` slice to its one of the `targets`, on the root or on every rank.
    pub fn gather_chunk(&mut self, own: Slice, targets: &[Slice]) -> Step {
        let packed = self.pack(targets, 1);
        // A rank that is alone on its host, and has the targets, receives straight into them.
        let is_packed = !(self.is_alone() && self.is_root());
        let (places, hosts, root) =
            (if is_packed { &packed.slices } else { targets }, self.hosts, self.root_host());
        let room =
            if is_packed { packed.shard(self.host..self.host + 1) } else { targets[self.rank] };
        self.gather_on_host(own, room, &self.lengths_here(targets))?;
        let shards = &|range| of_hosts(hosts, places, range);
        if self.leads() && self.fits_tree(packed.whole.bytes) {
            self.gather_up(shards)?;
        } else if self.leads() {
            self.gather_shards(shards, |host| root.is_none_or(|root| root == host))?;
        }
        if is_packed && root.is_none() {
            self.broadcast_on_host(packed.whole, packed.whole)?;
        }
        if is_packed && self.is_root() {
            places.iter().zip(targets).for_each(|(&place, &target)| self.copy(place, target));
        }
        Ok(())
    }

    pub fn scatter(&mut self, blocks: &impl Blocks) -> Step {
        self.each_chunk(blocks.longest(), self.slice_length(1), |me, chunk| {
            let (sources, hosts) = (me.in_blocks(Input, blocks, &chunk), me.hosts);
            let packed = me.pack(&sources, 1);
            let places = if me.is_root() { &sources } else { &packed.slices };
            let shards = &|range| of_hosts(hosts, places, range);
            if me.leads() && me.fits_tree(packed.whole.bytes) {
                me.scatter_down(shards)?;
            } else if me.leads() {
                me.scatter_shards(shards)?;
            }
            if me.is_root() {
                me.node_peers()
                    .iter()
                    .for_each(|&rank| me.copy(sources[rank], packed.slices[rank]));
            }
            me.scatter_on_host(
                packed.shard(me.host..me.host + 1),
                &me.lengths_here(&sources),
                Slice::new(Output, chunk),
            )
        })
    }

    /// Bytes in a chunk of one buffer: a message for the tree, or else one for each host.
    pub fn chunk_length(&self, is_small: bool) -> usize {
        self.sizes.chunk.min(self.sizes.message * if is_small { 1 } else { self.hosts.count() })
    }

    /// Bytes in each host's shard of a chunk, if each of them grows to `width`.
    pub fn shard_length(&self, bytes: usize, width: usize) -> usize {
        bytes.div_ceil(self.hosts.count()).next_multiple_of(self.sizes.grain / width)
    }

    /// Up to three hosts, a direct exchange takes no more messages than the tree.
    fn fits_tree(&self, bytes: usize) -> bool {
        bytes <= self.sizes.message && self.hosts.count() > 3
    }

    /// By rank, the part of its block of `area` that is in `chunk`.
    pub fn in_blocks(&self, area: Area, blocks: &impl Blocks, chunk: &Range<usize>) -> Vec<Slice> {
        (0..self.hosts.size()).map(|rank| Slice::new(area, clip(blocks.of(rank), chunk))).collect()
    }

    /// The lengths of this host's ranks' `slices`, by local rank.
    pub fn lengths_here(&self, slices: &[Slice]) -> Vec<usize> {
        self.node_peers().iter().map(|&rank| slices[rank].bytes).collect()
    }

    /// Takes scratch memory for `slices`, with each byte grown to `width`.
    pub fn pack(&mut self, slices: &[Slice], width: usize) -> Packed {
        let whole = self.take(slices.iter().map(|slice| slice.bytes * width).sum());
        let (mut packed, mut end) = (Packed { whole, slices: slices.into(), bounds: vec![0] }, 0);
        for host in 0..self.hosts.count() {
            for &rank in self.hosts.members(host) {
                packed.slices[rank] = whole.part(end..end + slices[rank].bytes * width);
                end += packed.slices[rank].bytes;
            }
            packed.bounds.push(end);
        }
        packed
    }
}

/// The `slices` of the ranks on some hosts, host by host.
pub fn of_hosts(
    hosts: &symcoll_core::topology::Topology,
    slices: &[Slice],
    range: Range<usize>,
) -> Vec<Slice> {
    range.flat_map(|host| hosts.members(host)).map(|&rank| slices[rank]).collect()
}
