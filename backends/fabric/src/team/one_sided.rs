//! Puts, gets and atomics on other hosts.

use std::collections::VecDeque;
use std::sync::Arc;

use symcoll_core::pieces::MAX_MESSAGE;
use symcoll_core::{Cause, Halted};
use symcoll_cpu::{Address, Block, Change, Group, Member};

use super::Team;
use crate::books::CAPACITY;
use crate::frame::{Frame, Kind, Request};
use crate::node::Node;
use crate::windows::Exposed;

/// Parts of a long get that are asked for at once.
const PARTS_AHEAD: usize = 4;

/// This rank's hold on a window, which other hosts are told of the end of.
pub struct Hold {
    node: Arc<Node>,
    key: u64,
    abroad: Arc<[usize]>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.node.is_inherited() {
            self.node.with(|state| {
                self.abroad
                    .iter()
                    .for_each(|&peer| state.wire.send(peer, Kind::Dropped { key: self.key }, &[]))
            });
        }
    }
}

/// A request whose reply is thrown away if nobody waits for it.
struct Pending<'a> {
    node: &'a Node,
    rank: usize,
    ticket: u64,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.node.with(|state| state.replies.remove(&self.ticket));
    }
}

impl Team {
    pub(super) fn expose_window(&self, group: &Group, block: &Arc<Block>) -> Hold {
        let (key, seat) = (block.key(), group.seat());
        self.node.with(|state| {
            let holders = self
                .abroad
                .iter()
                .copied()
                .filter(|&peer| !self.node.lifelines.standing(peer).has_ended)
                .collect();
            state.windows.0.insert(
                key,
                Exposed {
                    team: self.id,
                    block: Arc::clone(block),
                    seat,
                    holders,
                    has_failed: false,
                },
            )
        });
        Hold { node: Arc::clone(&self.node), key, abroad: Arc::clone(&self.abroad) }
    }

    pub(super) fn write(
        &self,
        group: &Group,
        rank: usize,
        target: Address,
        source: &[u8],
        signal: Option<Change>,
    ) -> Result<(), Halted> {
        let peer = self.world_ranks[rank];
        for start in (0..source.len().max(1)).step_by(MAX_MESSAGE) {
            let end = source.len().min(start + MAX_MESSAGE);
            let kind = Kind::Put {
                target: Address { offset: target.offset + start, ..target },
                signal: signal.filter(|_| end == source.len()),
            };
            group.wait_for_rank("put".into(), rank, &|| None, || {
                self.with(|book, wire| {
                    (wire.unsent(peer) < CAPACITY).then(|| {
                        wire.send(peer, kind, &source[start..end]);
                        book.note_write(rank);
                    })
                })
            })?;
        }
        Ok(())
    }

    pub(super) fn read(
        &self,
        group: &Group,
        rank: usize,
        target: &mut [u8],
        source: Address,
    ) -> Result<(), Halted> {
        let (mut parts, mut asked) = (target.chunks_mut(MAX_MESSAGE).enumerate(), VecDeque::new());
        loop {
            for (index, part) in parts.by_ref().take(PARTS_AHEAD - asked.len()) {
                let source = Address { offset: source.offset + index * MAX_MESSAGE, ..source };
                asked.push_back((self.ask(rank, Request::Get { source, bytes: part.len() }), part));
            }
            let Some((pending, part)) = asked.pop_front() else { return Ok(()) };
            let reply = self.expect(group, "get", &pending, part.len())?;
            part.copy_from_slice(reply.payload());
            self.node.with(|state| state.wire.recycle(reply));
        }
    }

    pub(super) fn change(&self, group: &Group, rank: usize, change: Change) -> Result<u64, Halted> {
        let reply = self.expect(
            group,
            "an atomic operation",
            &self.ask(rank, Request::Update(change)),
            size_of::<u64>(),
        )?;
        Ok(bytemuck::pod_read_unaligned(reply.payload()))
    }

    pub(super) fn complete_writes(&self, group: &Group) -> Result<(), Halted> {
        let written = self.with(|book, _| book.written.clone());
        for (pending, puts) in Vec::from_iter(
            written.into_iter().map(|(rank, puts)| (self.ask(rank, Request::Ping), puts)),
        ) {
            // What was put to a rank that has left in good order is of use to nobody.
            let absence = || {
                group
                    .absence(pending.rank, Member::LEFT)
                    .filter(|cause| !matches!(cause, Cause::Left { .. }))
            };
            if let (None, Some(cause)) = (self.wait(group, "quiet", &pending)?, absence()) {
                return Err(group.fail("quiet".into(), cause));
            }
            self.with(|book, _| {
                book.written.retain(|&rank, &mut latest| (rank, latest) != (pending.rank, puts))
            });
        }
        Ok(())
    }

    fn ask(&self, rank: usize, request: Request) -> Pending<'_> {
        Pending {
            node: &self.node,
            rank,
            ticket: self.node.with(|state| state.ask(self.world_ranks[rank], request)),
        }
    }

    /// The reply, or `None` if the rank has gone. One that has only ended still replies.
    fn wait(
        &self,
        group: &Group,
        call: &'static str,
        &Pending { node, rank, ticket }: &Pending,
    ) -> Result<Option<Frame>, Halted> {
        group.wait_for_rank(call.into(), rank, &|| None, || {
            let is_gone = node.lifelines.is_gone(self.world_ranks[rank]);
            node.with(|state| state.reply(ticket)).map(Some).or(is_gone.then_some(None))
        })
    }

    fn expect(
        &self,
        group: &Group,
        call: &'static str,
        pending: &Pending,
        bytes: usize,
    ) -> Result<Frame, Halted> {
        self.wait(group, call, pending)?.filter(|reply| reply.payload().len() == bytes).ok_or_else(
            || {
                let left = Cause::Left { ranks: vec![pending.rank] };
                group.fail(call.into(), group.absence(pending.rank, Member::LEFT).unwrap_or(left))
            },
        )
    }
}
