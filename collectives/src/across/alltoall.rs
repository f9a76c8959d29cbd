//! Alltoall across hosts. No two ranks send the same bytes, so long blocks go straight from rank to
//! rank. Short ones go through the leaders, in a logarithmic number of messages.

use symcoll_core::DType;
use symcoll_core::pieces::Piece;
use symcoll_core::pieces::Store::{Input, Output};

use super::{Rank, Step, Tiers, clip};
use crate::Collective;
use crate::blocks::{Blocks, Even};
use crate::pattern::others;

impl<T: Tiers> Rank<'_, T> {
    pub(super) fn alltoall(&mut self, block: usize) -> Step {
        let (hosts, widest) = (self.hosts.count(), self.hosts.widest());
        let fits = block * widest * widest * hosts.div_ceil(2) <= self.sizes.message;
        let saves_messages = self.hosts.size() > 3 && block <= self.sizes.overhead / 16;
        if fits && saves_messages {
            self.through_leaders(block)
        } else {
            self.exchange(&Even(block), &Even(block))
        }
    }

    /// A rank sends a piece to every peer before it receives any, so this works in place too.
    pub(super) fn exchange(&mut self, sent: &impl Blocks, received: &impl Blocks) -> Step {
        let (hosts, host) = (self.hosts, self.host);
        let peers = Vec::from_iter(
            others(self.rank, hosts.size()).filter(|&peer| hosts.host(peer) != host),
        );
        let length = self
            .sizes
            .message
            .min(self.sizes.tile / hosts.size() / self.sizes.grain * self.sizes.grain);
        self.each_tile(sent.longest().max(received.longest()), length, |me, tile| {
            let is_due = |piece: &Piece| piece.bytes > 0 || tile.start == 0;
            for &peer in &peers {
                let piece = Some(Input.piece(clip(sent.of(peer), &tile))).filter(is_due);
                piece.into_iter().try_for_each(|piece| me.tiers.send(peer, &[piece]))?;
            }
            for &peer in peers.iter().rev() {
                let piece = Some(Output.piece(clip(received.of(peer), &tile))).filter(is_due);
                piece.into_iter().try_for_each(|piece| me.tiers.receive(peer, &[piece]))?;
            }
            Ok(())
        })?;
        // The neighbours' blocks need not lie together, so each pair swaps in a turn of its own.
        let (neighbours, seat) = (self.neighbours(), hosts.seat(self.rank));
        for turn in 0..neighbours.len() {
            let partner = (turn + neighbours.len() - seat) % neighbours.len();
            let pieces = [
                Input.piece(sent.of(neighbours[partner])),
                Output.piece(received.of(neighbours[partner])),
            ];
            let [send, receive] = pieces.map(|piece| {
                Vec::from_iter(
                    (0..neighbours.len()).map(|seat| if seat == partner { piece.bytes } else { 0 }),
                )
            });
            self.trade(&send, pieces[0], &receive, pieces[1])?;
        }
        Ok(())
    }

    /// Bruck's algorithm. A *parcel* is all that one host has for the one some distance after it, by
    /// sender and then by receiver. In each round, parcels whose distance has that bit move by it.
    fn through_leaders(&mut self, block: usize) -> Step {
        let (hosts, count, seats) = (self.hosts, self.hosts.count(), self.neighbours().len());
        let (row, root) = (hosts.size() * block, self.leader_seat());
        let table = if self.leads() { self.take(seats * row) } else { Piece::NONE };
        let cell = |seat: usize, rank: usize| {
            table.part(seat * row + rank * block..seat * row + (rank + 1) * block)
        };
        self.tiers.within(Collective::Gather { root }, DType::U8, Input.piece(0..row), table)?;
        if self.leads() {
            let (after, before) = (
                |host: usize, distance: usize| (host + distance) % count,
                |host: usize, distance: usize| (host + count - distance) % count,
            );
            let outgoing = |distance| {
                let receivers = hosts.members(after(self.host, distance));
                Vec::from_iter(
                    (0..seats).flat_map(|seat| receivers.iter().map(move |&rank| cell(seat, rank))),
                )
            };
            let mut parcels = Vec::from_iter((0..count).map(outgoing));
            for bit in (0..count.next_power_of_two().ilog2()).map(|round| 1 << round) {
                let moving = || (0..count).filter(move |distance| distance & bit != 0);
                let pieces = |parcels: &[Vec<Piece>]| {
                    Vec::from_iter(moving().flat_map(|distance| parcels[distance].clone()))
                };
                self.tiers.send(self.leader(after(self.host, bit)), &pieces(&parcels))?;
                for distance in moving() {
                    let origin = before(self.host, distance & (2 * bit - 1));
                    let ranks = |host| hosts.members(host).len();
                    parcels[distance] =
                        vec![self.take(ranks(origin) * ranks(after(origin, distance)) * block)];
                }
                self.tiers.receive(self.leader(before(self.host, bit)), &pieces(&parcels))?;
            }
            // The host's own blocks are still in the table, which is about to be transposed.
            let own = self.take(seats * seats * block);
            let nth = |parcel: Piece, index: usize| parcel.part(index * block..(index + 1) * block);
            for (index, piece) in
                std::mem::replace(&mut parcels[0], vec![own]).into_iter().enumerate()
            {
                self.tiers.copy(piece, nth(own, index));
            }
            for (distance, parcel) in parcels.iter().enumerate() {
                for (place, &sender) in
                    hosts.members(before(self.host, distance)).iter().enumerate()
                {
                    (0..seats).for_each(|seat| {
                        self.tiers.copy(nth(parcel[0], place * seats + seat), cell(seat, sender))
                    });
                }
            }
        }
        self.tiers.within(Collective::Scatter { root }, DType::U8, table, Output.piece(0..row))
    }
}
