//! Reductions across hosts. Each host reduces its ranks' inputs in rank order. The hosts' partial
//! results, still as accumulators, are then reduced in the order of the tree, whichever way they
//! travel. So the bits do not depend on the algorithm.

use std::ops::Range;

use symcoll_core::Halted;
use symcoll_core::executor::Area::{Input, Output};

use super::copies::of_hosts;
use super::rank::{Rank, Step};
use super::slice::clip;
use super::{Convert, Hierarchy, Slice};
use crate::Collective;
use crate::blocks::{Blocks, nth_part};
use crate::ranks::only;

impl<T: Hierarchy> Rank<'_, T> {
    /// Allreduce and reduce. A short chunk goes up the tree. A long one is a reduce_scatter and
    /// then a gather among the leaders. With no bytes, this is a barrier.
    pub fn reduce(&mut self, bytes: usize) -> Step {
        let (width, size) = (self.width(), self.hosts.size());
        let is_small = self.prefers_tree(bytes * width, 2, bytes * (width + 1));
        self.each_chunk(bytes, self.chunk_length(is_small) / width, |me, chunk| {
            let bytes = chunk.len();
            let output =
                if me.is_root() { Slice::new(Output, chunk.clone()) } else { me.take(bytes) };
            let room = if width == 1 { output } else { me.take(bytes * width) };
            let own = me.widened(Slice::new(Input, chunk), room);
            let partial = me.reduce_on_host(own, room)?;
            if me.leads() && is_small {
                let total = me.reduce_up(partial, room)?;
                if me.is_root() {
                    me.finish(total, output, size);
                }
            } else if me.leads() {
                let (length, root) = (me.shard_length(bytes, width), me.root_host());
                let wide = |host| partial.part(nth_part(0..partial.bytes, length * width, host));
                let narrow = |host| output.part(nth_part(0..bytes, length, host));
                let total = me.reduce_shards(&|hosts| vec![wide(hosts.start)], wide(me.host))?;
                me.finish(total, narrow(me.host), size);
                me.gather_shards(&|hosts| vec![narrow(hosts.start)], |host| {
                    root.is_none_or(|root| root == host)
                })?;
            }
            if me.root.is_none() { me.broadcast_on_host(output, output) } else { Ok(()) }
        })
    }

    pub fn reduce_scatter(&mut self, blocks: &impl Blocks) -> Step {
        let (width, hosts) = (self.width(), self.hosts);
        let own = 0..blocks.of(self.rank).len();
        self.each_chunk(blocks.longest(), self.slice_length(width), |me, chunk| {
            let (sources, output) = (
                me.in_blocks(Input, blocks, &chunk),
                Slice::new(Output, clip(own.clone(), &chunk)),
            );
            let (packed, here) = (me.pack(&sources, width), only(me.host));
            let bytes = packed.whole.bytes;
            let is_small =
                bytes <= me.sizes.message && hosts.count() > 3 && me.prefers_tree(bytes, 1, bytes);
            if me.is_alone() && !is_small && !me.needs_widening() {
                let total =
                    me.reduce_shards(&|range| of_hosts(hosts, &sources, range), sources[me.rank])?;
                me.finish(total, output, hosts.size());
                return Ok(());
            }
            for (&source, &place) in sources.iter().zip(&packed.slices) {
                let widened = me.widened(source, place);
                me.copy(widened, place);
            }
            me.reduce_on_host(packed.whole, packed.whole)?;
            let results = me.take(packed.shard(here.clone()).bytes / width);
            if me.leads() {
                let total = match is_small {
                    true => me.reduce_up(packed.whole, packed.whole).map(|_| packed.shard(here))?,
                    false => {
                        me.reduce_shards(&|range| vec![packed.shard(range)], packed.shard(here))?
                    }
                };
                me.finish(total, results, hosts.size());
            }
            me.scatter_on_host(results, &me.lengths_here(&sources), output)
        })
    }

    /// Each host scans its own ranks. At each level of the tree the leaders exchange their
    /// subtrees' totals, so that each learns the total of the hosts before its own, which its ranks
    /// then add.
    pub fn scan(&mut self, bytes: usize) -> Step {
        if !self.hosts.are_consecutive() {
            return self.each_chunk(bytes, self.slice_length(1), Self::scan_interleaved);
        }
        let width = self.width();
        self.each_chunk(bytes, self.sizes.message / width, |me, chunk| {
            let [prefix, before, total, other] = [(); 4].map(|()| me.take(chunk.len() * width));
            let own = me.widened(Slice::new(Input, chunk.clone()), prefix);
            me.on_host(
                Collective::Scan(me.op.partial()),
                me.op.accumulator(me.dtype).0,
                own,
                prefix,
            )?;
            let (mut so_far, mut is_first) = (prefix, true);
            for level in if me.leads() { me.levels() } else { Vec::new() } {
                me.send_to(level.to, &[so_far]);
                me.receive_from(level.from, &[other])?;
                me.combine(std::mem::replace(&mut so_far, total), other, total);
                match level.other.start < level.own.start {
                    true if std::mem::take(&mut is_first) => me.copy(other, before),
                    true => me.combine(before, other, before),
                    false => {}
                }
            }
            if me.host > 0 {
                me.broadcast_on_host(before, before)?;
                me.combine(before, prefix, prefix);
            }
            me.finish(prefix, Slice::new(Output, chunk), me.rank + 1);
            Ok(())
        })
    }

    /// If the hosts' ranks interleave, a host's total is of no use to another. So every rank
    /// gathers all the inputs, and reduces those up to its own.
    fn scan_interleaved(&mut self, chunk: Range<usize>) -> Step {
        let inputs = Vec::from_iter((0..self.hosts.size()).map(|_| self.take(chunk.len())));
        self.gather_chunk(Slice::new(Input, chunk.clone()), &inputs)?;
        let [total, next] = [(); 2].map(|()| self.take(chunk.len() * self.width()));
        let first = self.widened(inputs[0], total);
        self.copy(first, total);
        for &input in &inputs[1..=self.rank] {
            let next = self.widened(input, next);
            self.combine(total, next, total);
        }
        self.finish(total, Slice::new(Output, chunk), self.rank + 1);
        Ok(())
    }

    /// Bytes of accumulator for each byte of input.
    fn width(&self) -> usize {
        self.op.accumulator(self.dtype).1
    }

    fn needs_widening(&self) -> bool {
        self.width() > 1 || self.op.factor() != 1.0
    }

    /// `input` as accumulators: in `room`, or where it is if it needs no change.
    fn widened(&mut self, input: Slice, room: Slice) -> Slice {
        if !self.needs_widening() {
            return input;
        }
        self.executor.convert(Convert::Widen, input, room);
        room
    }

    /// Reduces this host's ranks' accumulators, and returns where the leader has the result.
    fn reduce_on_host(&mut self, own: Slice, room: Slice) -> Result<Slice, Halted> {
        if self.is_alone() {
            return Ok(own);
        }
        let collective = Collective::Reduce { op: self.op.partial(), root: self.local_leader() };
        let output = if self.leads() { room } else { Slice::NONE };
        self.on_host(collective, self.op.accumulator(self.dtype).0, own, output).map(|()| room)
    }
}
