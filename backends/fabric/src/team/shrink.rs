//! How the survivors of a failed team agree on a new one, across hosts.
//!
//! The *chair* is the lowest rank that is still there. Each member answers the chair, which decides
//! once all have answered, gone or outlasted the timeout. If the chair goes, they answer the next. A
//! member that has heard a decision passes it on instead, so no later chair can decide otherwise.

use std::time::Instant;

use symcoll_core::rendezvous::{JobId, TICK};
use symcoll_core::{Cause, Error, Failure, Result};
use symcoll_cpu::{Group, Member, Survivors};

use super::Team;
use crate::frame::{News, Request};

impl Team {
    pub(super) fn agree_on_survivors(
        &self,
        group: &Group,
        offset: usize,
    ) -> Result<(u64, Survivors)> {
        let (me, is_lost) = (group.rank(), |rank| group.absence(rank, Member::RETIRED).is_some());
        let (mut chair, mut since, mut answered) = (0, Instant::now(), None);
        let decision = loop {
            self.node.progress();
            if let Some(decision) = self.with(|book, _| book.shrunk.clone()) {
                break decision;
            }
            // A chair may be waiting out the timeout itself.
            if chair != me
                && (is_lost(chair) || since.elapsed() > group.timeout().saturating_mul(2))
            {
                (chair, since) = (chair + 1, Instant::now());
                continue;
            }
            // A decision may have been among the frames that this rank was away for.
            if self.abroad.iter().any(|&peer| self.node.lifelines.has_given_up(peer)) {
                return Ok((0, Survivors::new()));
            }
            if chair == me {
                let answer = |rank| {
                    if rank == me {
                        Some(offset)
                    } else {
                        self.with(|book, _| book.peer(self.world_ranks[rank]).offset)
                    }
                };
                let answers = Vec::from_iter(
                    (me..group.size())
                        .filter(|&rank| rank == me || !is_lost(rank))
                        .map(|rank| (rank, answer(rank))),
                );
                if answers.iter().all(|answer| answer.1.is_some())
                    || since.elapsed() > group.timeout()
                {
                    break (
                        JobId::random()?.digest(()) as u64,
                        answers
                            .into_iter()
                            .filter_map(|(rank, offset)| Some((rank, offset?)))
                            .collect(),
                    );
                }
            } else if answered.replace(chair) != Some(chair) {
                self.with(|_, wire| {
                    wire.send(self.world_ranks[chair], self.kind(News::Shrinking { offset }), &[])
                });
            }
            if (self.node.settings.interrupted)() {
                let (call, team, cause) =
                    ("shrink".into(), group.name().into(), Cause::Interrupted { rank: me });
                return Err(Error::Team(Box::new(Failure { call, sequence: None, team, cause })));
            }
            std::thread::sleep((since.elapsed() / 8).min(TICK));
        };
        let bytes = postcard::to_allocvec(&decision).unwrap_or_default();
        let others = Vec::from_iter((0..group.size()).filter(|&rank| rank != me && !is_lost(rank)));
        self.with(|_, wire| {
            others.iter().for_each(|&rank| {
                wire.send(self.world_ranks[rank], self.kind(News::Shrunk), &bytes)
            })
        });
        // Leaving the old team must not overtake the decision, and on this host it could.
        others
            .into_iter()
            .filter(|&rank| group.seat_of(rank).is_some())
            .for_each(|rank| self.deliver(group, rank));
        Ok(decision)
    }

    /// Waits, but not for long, until `rank` has this rank's frames.
    fn deliver(&self, group: &Group, rank: usize) {
        let (ticket, started) = (
            self.node.with(|state| state.ask(self.world_ranks[rank], Request::Ping)),
            Instant::now(),
        );
        while self.node.with(|state| state.reply(ticket)).is_none()
            && group.absence(rank, Member::LEFT).is_none()
            && started.elapsed() < 100 * TICK
        {
            std::thread::sleep((started.elapsed() / 8).min(TICK));
            self.node.progress();
        }
    }
}
