//! Alltoall across hosts. No two ranks send the same bytes, so long blocks go straight from rank to
//! rank. Short ones go through the leaders, in a logarithmic number of messages.

use symcoll_core::DType;
use symcoll_core::executor::Area::{Input, Output};

use super::rank::{Rank, Step};
use super::slice::clip;
use super::{Hierarchy, Sizes, Slice};
use crate::Collective;
use crate::blocks::{Blocks, Even};
use crate::ranks::others;

impl<T: Hierarchy> Rank<'_, T> {
    pub fn alltoall(&mut self, block: usize) -> Step {
        let (hosts, widest) = (self.hosts.count(), self.hosts.widest());
        let fits = block * widest * widest * hosts.div_ceil(2) <= self.sizes.message;
        let saves_messages = self.hosts.size() > 3 && block <= self.sizes.overhead / 16;
        if fits && saves_messages {
            self.through_leaders(block)
        } else {
            self.exchange(&Even(block), &Even(block))
        }
    }

    /// A rank sends a slice to every peer before it receives any, so this works in place too.
    pub fn exchange(&mut self, sent: &impl Blocks, received: &impl Blocks) -> Step {
        let (hosts, host) = (self.hosts, self.host);
        let peers = Vec::from_iter(
            others(self.rank, hosts.size()).filter(|&peer| hosts.host(peer) != host),
        );
        let Sizes { message, chunk, grain, .. } = self.sizes;
        let length = message.min(chunk / hosts.size() / grain * grain);
        self.each_chunk(sent.longest().max(received.longest()), length, |me, chunk| {
            let is_due = |slice: &Slice| slice.bytes > 0 || chunk.start == 0;
            for &peer in &peers {
                let slice = Some(Slice::new(Input, clip(sent.of(peer), &chunk))).filter(is_due);
                slice.into_iter().for_each(|slice| me.send(peer, &[slice]));
            }
            peers.iter().rev().try_for_each(|&peer| {
                let slice = Slice::new(Output, clip(received.of(peer), &chunk));
                if is_due(&slice) { me.receive(peer, &[slice]) } else { Ok(()) }
            })
        })?;
        // The blocks for this host's ranks need not be adjacent, so each pair swaps in a call of
        // its own.
        let (ranks, own) = (self.node_peers(), hosts.local_rank(self.rank));
        (0..ranks.len()).try_for_each(|round| {
            let partner = (round + ranks.len() - own) % ranks.len();
            let input = Slice::new(Input, sent.of(ranks[partner]));
            let output = Slice::new(Output, received.of(ranks[partner]));
            let (mut send, mut receive) = (vec![0; ranks.len()], vec![0; ranks.len()]);
            (send[partner], receive[partner]) = (input.bytes, output.bytes);
            let collective = Collective::Alltoallv { send: &send, receive: &receive };
            self.copy_on_host(collective, input, output)
        })
    }

    /// Bruck's algorithm among the leaders. A *bundle* is all that one host has for the host some
    /// distance after it, ordered by sender and then by receiver. In the round for each bit, every
    /// bundle whose distance has that bit set moves that many hosts on. So there are log2(hosts)
    /// rounds.
    fn through_leaders(&mut self, block: usize) -> Step {
        let (hosts, count, local_size) = (self.hosts, self.hosts.count(), self.node_peers().len());
        let (row, root) = (hosts.size() * block, self.local_leader());
        let table = if self.leads() { self.take(local_size * row) } else { Slice::NONE };
        let cell = |local_rank: usize, rank: usize| {
            table.part(local_rank * row + rank * block..local_rank * row + (rank + 1) * block)
        };
        self.on_host(Collective::Gather { root }, DType::U8, Slice::new(Input, 0..row), table)?;
        if self.leads() {
            let after = |host: usize, distance: usize| (host + distance) % count;
            let before = |host: usize, distance: usize| after(host, count - distance);
            let outgoing = |distance| {
                let receivers = hosts.members(after(self.host, distance));
                Vec::from_iter((0..local_size).flat_map(|local_rank| {
                    receivers.iter().map(move |&rank| cell(local_rank, rank))
                }))
            };
            let mut bundles = Vec::from_iter((0..count).map(outgoing));
            for bit in (0..count.next_power_of_two().ilog2()).map(|round| 1 << round) {
                let moving = || (0..count).filter(move |distance| distance & bit != 0);
                let slices = |bundles: &[Vec<Slice>]| {
                    Vec::from_iter(moving().flat_map(|distance| bundles[distance].clone()))
                };
                self.send_to([after(self.host, bit)], &slices(&bundles));
                for distance in moving() {
                    let origin = before(self.host, distance & (2 * bit - 1));
                    let ranks = |host| hosts.members(host).len();
                    bundles[distance] =
                        vec![self.take(ranks(origin) * ranks(after(origin, distance)) * block)];
                }
                self.receive(self.leader(before(self.host, bit)), &slices(&bundles))?;
            }
            // The host's own blocks are still in the table, which is about to be transposed.
            let own = self.take(local_size * local_size * block);
            let nth = |bundle: Slice, index: usize| bundle.part(index * block..(index + 1) * block);
            for (index, slice) in
                std::mem::replace(&mut bundles[0], vec![own]).into_iter().enumerate()
            {
                self.copy(slice, nth(own, index));
            }
            for (distance, bundle) in bundles.iter().enumerate() {
                for (place, &sender) in
                    hosts.members(before(self.host, distance)).iter().enumerate()
                {
                    (0..local_size).for_each(|local_rank| {
                        self.copy(
                            nth(bundle[0], place * local_size + local_rank),
                            cell(local_rank, sender),
                        )
                    });
                }
            }
        }
        self.on_host(Collective::Scatter { root }, DType::U8, table, Slice::new(Output, 0..row))
    }
}
