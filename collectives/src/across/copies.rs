//! Broadcast, gather and scatter across hosts.

use std::ops::Range;

use symcoll_core::pieces::Piece;
use symcoll_core::pieces::Store::{self, Input, Output};

use super::{Rank, Step, Tiers, clip};
use crate::blocks::{Blocks, piece};

/// One piece of every rank's block, packed in scratch memory host by host.
pub(super) struct Packed {
    pub whole: Piece,
    /// By rank.
    pub pieces: Vec<Piece>,
    /// Where each host's share starts within the whole, and then where the last one ends.
    bounds: Vec<usize>,
}

impl Packed {
    pub fn share(&self, hosts: Range<usize>) -> Piece {
        self.whole.part(self.bounds[hosts.start]..self.bounds[hosts.end])
    }
}

impl<T: Tiers> Rank<'_, T> {
    /// A long tile is scattered and then gathered, so that the root sends each byte only once.
    pub(super) fn broadcast(&mut self, bytes: usize) -> Step {
        let is_small = self.prefers_tree(bytes, 2, 2 * bytes);
        self.each_tile(bytes, self.tile_length(is_small), |me, tile| {
            let output = Output.piece(tile.clone());
            let held = if me.is_root() { Input.piece(tile) } else { output };
            if me.leads() && is_small {
                me.scatter_down(&|_| vec![held])?;
            } else if me.leads() {
                let (length, root) = (me.share_length(held.bytes, 1), me.root_host());
                let shares = &|hosts: Range<usize>| {
                    vec![held.part(piece(0..held.bytes, length, hosts.start))]
                };
                me.scatter_shares(shares)?;
                me.gather_shares(shares, |host| Some(host) != root)?;
            }
            me.tell_neighbours(held, output)
        })
    }

    pub(super) fn gather(&mut self, blocks: &impl Blocks) -> Step {
        let own = 0..blocks.of(self.rank).len();
        self.each_tile(blocks.longest(), self.piece_length(1), |me, tile| {
            let targets = me.in_blocks(Output, blocks, &tile);
            me.gather_tile(Input.piece(clip(own.clone(), &tile)), &targets)
        })
    }

    /// Copies each rank's `own` piece to its one of the `targets`, on the root or on every rank.
    pub(super) fn gather_tile(&mut self, own: Piece, targets: &[Piece]) -> Step {
        let packed = self.pack(targets, 1);
        // A leader with no neighbours needs nothing packed, if it has the targets.
        let is_packed = !(self.is_alone() && self.is_root());
        let (places, hosts, root) =
            (if is_packed { &packed.pieces } else { targets }, self.hosts, self.root_host());
        let home =
            if is_packed { packed.share(self.host..self.host + 1) } else { targets[self.rank] };
        self.collect_from_neighbours(own, home, &self.lengths_here(targets))?;
        let shares = &|range| of_hosts(hosts, places, range);
        if self.leads() && self.fits_tree(packed.whole.bytes) {
            self.gather_up(shares)?;
        } else if self.leads() {
            self.gather_shares(shares, |host| root.is_none_or(|root| root == host))?;
        }
        if is_packed && root.is_none() {
            self.tell_neighbours(packed.whole, packed.whole)?;
        }
        if is_packed && self.is_root() {
            places.iter().zip(targets).for_each(|(&place, &target)| self.tiers.copy(place, target));
        }
        Ok(())
    }

    pub(super) fn scatter(&mut self, blocks: &impl Blocks) -> Step {
        self.each_tile(blocks.longest(), self.piece_length(1), |me, tile| {
            let (sources, hosts) = (me.in_blocks(Input, blocks, &tile), me.hosts);
            let packed = me.pack(&sources, 1);
            let places = if me.is_root() { &sources } else { &packed.pieces };
            let shares = &|range| of_hosts(hosts, places, range);
            if me.leads() && me.fits_tree(packed.whole.bytes) {
                me.scatter_down(shares)?;
            } else if me.leads() {
                me.scatter_shares(shares)?;
            }
            if me.is_root() {
                me.neighbours()
                    .iter()
                    .for_each(|&rank| me.tiers.copy(sources[rank], packed.pieces[rank]));
            }
            me.deal_to_neighbours(
                packed.share(me.host..me.host + 1),
                &me.lengths_here(&sources),
                Output.piece(tile),
            )
        })
    }

    /// Bytes in a tile of one buffer: a message for the tree, or else one for each host.
    pub(super) fn tile_length(&self, is_small: bool) -> usize {
        self.sizes.tile.min(self.sizes.message * if is_small { 1 } else { self.hosts.count() })
    }

    /// Bytes in each host's share of a tile, if each of them grows to `width`.
    pub(super) fn share_length(&self, bytes: usize, width: usize) -> usize {
        bytes.div_ceil(self.hosts.count()).next_multiple_of(self.sizes.grain / width)
    }

    /// Up to three hosts, a direct exchange takes no more messages than the tree.
    fn fits_tree(&self, bytes: usize) -> bool {
        bytes <= self.sizes.message && self.hosts.count() > 3
    }

    /// By rank, the part of its block of `store` that is in `tile`.
    pub(super) fn in_blocks(
        &self,
        store: Store,
        blocks: &impl Blocks,
        tile: &Range<usize>,
    ) -> Vec<Piece> {
        (0..self.hosts.size()).map(|rank| store.piece(clip(blocks.of(rank), tile))).collect()
    }

    /// The lengths of the neighbours' `pieces`, by seat.
    pub(super) fn lengths_here(&self, pieces: &[Piece]) -> Vec<usize> {
        self.neighbours().iter().map(|&rank| pieces[rank].bytes).collect()
    }

    /// Takes room for `pieces`, with each byte grown to `width`.
    pub(super) fn pack(&mut self, pieces: &[Piece], width: usize) -> Packed {
        let whole = self.take(pieces.iter().map(|piece| piece.bytes * width).sum());
        let (mut packed, mut end) = (Packed { whole, pieces: pieces.into(), bounds: vec![0] }, 0);
        for host in 0..self.hosts.count() {
            for &rank in self.hosts.members(host) {
                packed.pieces[rank] = whole.part(end..end + pieces[rank].bytes * width);
                end += packed.pieces[rank].bytes;
            }
            packed.bounds.push(end);
        }
        packed
    }
}

/// The `pieces` of the ranks on some hosts, host by host.
pub(super) fn of_hosts(
    hosts: &symcoll_core::hosts::Hosts,
    pieces: &[Piece],
    range: Range<usize>,
) -> Vec<Piece> {
    range.flat_map(|host| hosts.members(host)).map(|&rank| pieces[rank]).collect()
}
