//! Reductions across hosts. Each host reduces in rank order, and the hosts' partial results, still in
//! their accumulators' type, are folded in the order of the tree whichever way they travel.

use std::ops::Range;

use symcoll_core::Halted;
use symcoll_core::pieces::Piece;
use symcoll_core::pieces::Store::{Input, Output};

use super::copies::of_hosts;
use super::{Rank, Step, Tiers, clip};
use crate::Collective;
use crate::blocks::{Blocks, piece};
use crate::pattern::only;

impl<T: Tiers> Rank<'_, T> {
    /// Allreduce and reduce. With no bytes it is a barrier.
    pub(super) fn reduce(&mut self, bytes: usize) -> Step {
        let (width, size) = (self.width(), self.hosts.size());
        let is_small = self.prefers_tree(bytes * width, 2, bytes * (width + 1));
        self.each_tile(bytes, self.tile_length(is_small) / width, |me, tile| {
            let bytes = tile.len();
            let output = if me.is_root() { Output.piece(tile.clone()) } else { me.take(bytes) };
            let home = if width == 1 { output } else { me.take(bytes * width) };
            let own = me.admitted(Input.piece(tile), home);
            let partial = me.reduce_here(own, home)?;
            if me.leads() && is_small {
                let total = me.fold_up(partial, home)?;
                if me.is_root() {
                    me.tiers.finish(total, output, size);
                }
            } else if me.leads() {
                let (length, root) = (me.share_length(bytes, width), me.root_host());
                let wide = |host| partial.part(piece(0..partial.bytes, length * width, host));
                let narrow = |host| output.part(piece(0..bytes, length, host));
                let total = me.fold_shares(&|hosts| vec![wide(hosts.start)], wide(me.host))?;
                me.tiers.finish(total, narrow(me.host), size);
                me.gather_shares(&|hosts| vec![narrow(hosts.start)], |host| {
                    root.is_none_or(|root| root == host)
                })?;
            }
            if me.root.is_none() { me.tell_neighbours(output, output) } else { Ok(()) }
        })
    }

    pub(super) fn reduce_scatter(&mut self, blocks: &impl Blocks) -> Step {
        let (width, hosts) = (self.width(), self.hosts);
        let own = 0..blocks.of(self.rank).len();
        self.each_tile(blocks.longest(), self.piece_length(width), |me, tile| {
            let (sources, output) =
                (me.in_blocks(Input, blocks, &tile), Output.piece(clip(own.clone(), &tile)));
            let (packed, here) = (me.pack(&sources, width), only(me.host));
            let bytes = packed.whole.bytes;
            let is_small =
                bytes <= me.sizes.message && hosts.count() > 3 && me.prefers_tree(bytes, 1, bytes);
            if me.is_alone() && !is_small && !me.needs_admitting() {
                let total =
                    me.fold_shares(&|range| of_hosts(hosts, &sources, range), sources[me.rank])?;
                me.tiers.finish(total, output, hosts.size());
                return Ok(());
            }
            for (&source, &place) in sources.iter().zip(&packed.pieces) {
                let admitted = me.admitted(source, place);
                me.tiers.copy(admitted, place);
            }
            me.reduce_here(packed.whole, packed.whole)?;
            let results = me.take(packed.share(here.clone()).bytes / width);
            if me.leads() {
                let total = match is_small {
                    true => me.fold_up(packed.whole, packed.whole).map(|_| packed.share(here))?,
                    false => {
                        me.fold_shares(&|range| vec![packed.share(range)], packed.share(here))?
                    }
                };
                me.tiers.finish(total, results, hosts.size());
            }
            me.deal_to_neighbours(results, &me.lengths_here(&sources), output)
        })
    }

    /// Each leader learns, through the tree, the total of the hosts before its own.
    pub(super) fn scan(&mut self, bytes: usize) -> Step {
        if !self.hosts.are_consecutive() {
            return self.each_tile(bytes, self.piece_length(1), Self::scan_interleaved);
        }
        let width = self.width();
        self.each_tile(bytes, self.sizes.message / width, |me, tile| {
            let [prefix, before, total, other] = [(); 4].map(|()| me.take(tile.len() * width));
            let own = me.admitted(Input.piece(tile.clone()), prefix);
            me.tiers.within(
                Collective::Scan(me.op.partial()),
                me.op.accumulator(me.dtype).0,
                own,
                prefix,
            )?;
            let (mut so_far, mut is_first) = (prefix, true);
            for junction in if me.leads() { me.junctions() } else { Vec::new() } {
                junction
                    .to
                    .iter()
                    .try_for_each(|&host| me.tiers.send(me.leader(host), &[so_far]))?;
                junction
                    .from
                    .iter()
                    .try_for_each(|&host| me.tiers.receive(me.leader(host), &[other]))?;
                me.tiers.fold(std::mem::replace(&mut so_far, total), other, total);
                match junction.other.start < junction.own.start {
                    true if std::mem::take(&mut is_first) => me.tiers.copy(other, before),
                    true => me.tiers.fold(before, other, before),
                    false => {}
                }
            }
            if me.host > 0 {
                me.tell_neighbours(before, before)?;
                me.tiers.fold(before, prefix, prefix);
            }
            me.tiers.finish(prefix, Output.piece(tile), me.rank + 1);
            Ok(())
        })
    }

    /// Where hosts' ranks interleave, no host's total is of use to another. So all inputs travel.
    fn scan_interleaved(&mut self, tile: Range<usize>) -> Step {
        let inputs = Vec::from_iter((0..self.hosts.size()).map(|_| self.take(tile.len())));
        self.gather_tile(Input.piece(tile.clone()), &inputs)?;
        let [total, next] = [(); 2].map(|()| self.take(tile.len() * self.width()));
        let first = self.admitted(inputs[0], total);
        self.tiers.copy(first, total);
        for &input in &inputs[1..=self.rank] {
            let next = self.admitted(input, next);
            self.tiers.fold(total, next, total);
        }
        self.tiers.finish(total, Output.piece(tile), self.rank + 1);
        Ok(())
    }

    /// Bytes of accumulator for each byte of input.
    fn width(&self) -> usize {
        self.op.accumulator(self.dtype).1
    }

    fn needs_admitting(&self) -> bool {
        self.width() > 1 || self.op.factor() != 1.0
    }

    /// `input` as accumulators: in `room`, or where it is if it needs no change.
    fn admitted(&mut self, input: Piece, room: Piece) -> Piece {
        if !self.needs_admitting() {
            return input;
        }
        self.tiers.admit(input, room);
        room
    }

    /// Reduces the neighbours' accumulators, and returns where the leader has the result.
    fn reduce_here(&mut self, own: Piece, home: Piece) -> Result<Piece, Halted> {
        if self.is_alone() {
            return Ok(own);
        }
        let collective = Collective::Reduce { op: self.op.partial(), root: self.leader_seat() };
        let output = if self.leads() { home } else { Piece::NONE };
        self.tiers.within(collective, self.op.accumulator(self.dtype).0, own, output).map(|()| home)
    }
}
