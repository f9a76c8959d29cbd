//! The messages of collectives. Each carries its call's number and signature, for its receiver to
//! compare. A slow wait sends them too, since ranks that disagree may both be waiting.

use std::cell::Cell;

use symcoll_core::Halted;
use symcoll_cpu::{Group, Member, Site};

use super::Team;
use crate::books::{Book, CAPACITY};
use crate::frame::{Claim, Lane, News, weight};
use crate::wire::Wire;

impl Team {
    pub(super) fn send_message(
        &self,
        group: &Group,
        rank: usize,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Halted> {
        let member = self.world_ranks[rank];
        self.wait_on(group, rank, None, |book, wire| {
            let (claim, peer) = (book.claim(), book.peer(member));
            let outstanding = &mut peer.flows[Lane::Messages as usize].outstanding;
            *outstanding = Some(*outstanding + weight(bytes)).filter(|&total| total <= CAPACITY)?;
            peer.addressed = Some(claim);
            wire.send_with(member, self.kind(News::Message(claim)), bytes, &mut *fill);
            book.addressees.extend((wire.unsent(member) > 0).then_some(rank));
            Some(())
        })
    }

    pub(super) fn receive_message(
        &self,
        group: &Group,
        rank: usize,
        take: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Halted> {
        let member = self.world_ranks[rank];
        // A message of some other call stays, until comparing the claims fails the team.
        self.wait_on(group, rank, None, |book, wire| {
            let (claim, inbox) =
                (book.claim(), &mut book.peer(member).flows[Lane::Messages as usize].inbox);
            let (_, frame) = inbox.pop_front_if(|(theirs, _)| *theirs == Some(claim))?;
            book.consume(wire, self.id, member, Lane::Messages, frame.payload().len());
            take(frame.payload());
            wire.recycle(frame);
            Some(())
        })
    }

    pub(super) fn flush_messages(&self, group: &Group) -> Result<(), Halted> {
        for rank in self.with(|book, _| std::mem::take(&mut book.addressees)) {
            let member = self.world_ranks[rank];
            self.wait_on(group, rank, None, |book, wire| {
                // A peer can take its messages and leave before this rank hears that they were sent.
                let has_left = book.peer(member).flags & (Member::RETIRED | Member::LEFT) != 0
                    || self.node.lifelines.standing(member).has_closed;
                (has_left || wire.unsent(member) == 0).then_some(())
            })?;
        }
        Ok(())
    }

    pub(super) fn confirm_calls(&self, group: &Group) -> Result<(), Halted> {
        let ask = |book: &mut Book, wire: &mut Wire, rank: usize| {
            let member = self.world_ranks[rank];
            let claim = book
                .peers
                .get(&member)
                .and_then(|peer| peer.addressed.filter(|claim| claim.0 > peer.began))?;
            wire.send(member, self.kind(News::Asks(claim)), &[]);
            Some((rank, claim))
        };
        let asked = self.with(|book, wire| {
            Vec::from_iter((0..group.size()).filter_map(|rank| ask(book, wire, rank)))
        });
        for (rank, claim) in asked {
            self.wait_on(group, rank, Some(claim), |book, _| {
                (book.peer(self.world_ranks[rank]).began >= claim.0).then_some(())
            })?;
        }
        Ok(())
    }

    /// Waits for `rank`, in the latest call or else in the one that it has been `asked` about.
    fn wait_on(
        &self,
        group: &Group,
        rank: usize,
        asked: Option<Claim>,
        mut look: impl FnMut(&mut Book, &mut Wire) -> Option<()>,
    ) -> Result<(), Halted> {
        let Err(claim) =
            self.with(|book, wire| look(book, wire).ok_or(asked.unwrap_or(book.claim())))
        else {
            return Ok(());
        };
        let has_asked = Cell::new(asked.is_some());
        let obstacle = || {
            if !has_asked.replace(true) {
                self.with(|_, wire| {
                    wire.send(self.world_ranks[rank], self.kind(News::Asks(claim)), &[])
                });
            }
            group.absence(rank, Member::RETIRED)
        };
        group.wait_for_rank(
            Site { call: claim.1.kind().into(), sequence: Some(claim.0) },
            rank,
            &obstacle,
            || self.with(&mut look),
        )
    }
}
