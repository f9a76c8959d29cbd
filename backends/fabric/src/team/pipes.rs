//! The byte streams under send and receive, between hosts. Peers here go by their ranks in the world.

use symcoll_core::pieces::MAX_MESSAGE;
use symcoll_core::steps::LINE;

use super::Team;
use crate::books::CAPACITY;
use crate::frame::{Lane, News, weight};

impl Team {
    /// Writes gather until a flush, so that a header and a short message share a frame.
    pub(super) fn fill_pipe(&self, peer: usize, bytes: &[u8]) -> usize {
        self.with(|book, _| {
            let peer = book.peer(peer);
            let room = MAX_MESSAGE - peer.unflushed.len();
            let has_room = peer.flows[Lane::Pipe as usize].outstanding + MAX_MESSAGE <= CAPACITY
                && room >= LINE;
            let taken = if has_room { bytes.len().min(room) } else { 0 };
            peer.unflushed.extend(&bytes[..taken]);
            taken
        })
    }

    /// It counts as a write to the team's `member`, so that closing waits until it has arrived.
    pub(super) fn send_pipe(&self, member: usize) {
        let rank = self.world_ranks[member];
        self.with(|book, wire| {
            let peer = book.peer(rank);
            if !peer.unflushed.is_empty() {
                peer.flows[Lane::Pipe as usize].outstanding += weight(peer.unflushed.len());
                wire.send(rank, self.kind(News::Pipe), &peer.unflushed);
                peer.unflushed.clear();
                book.note_write(member);
            }
        });
    }

    pub(super) fn drain_pipe(&self, rank: usize, bytes: &mut [u8]) -> usize {
        self.with(|book, wire| {
            let Some(peer) = book.peers.get_mut(&rank) else { return 0 };
            let inbox = &mut peer.flows[Lane::Pipe as usize].inbox;
            let rest = inbox.front().map_or(&[][..], |(_, frame)| &frame.payload()[peer.read..]);
            let taken = rest.len().min(bytes.len());
            bytes[..taken].copy_from_slice(&rest[..taken]);
            peer.read += taken;
            if let Some((_, frame)) =
                inbox.pop_front_if(|(_, frame)| frame.payload().len() == peer.read)
            {
                let length = std::mem::take(&mut peer.read);
                book.consume(wire, self.id, rank, Lane::Pipe, length);
                wire.recycle(frame);
            }
            taken
        })
    }
}
