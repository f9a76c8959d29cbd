//! One rank's side of a team that spans hosts.

mod collectives;
mod one_sided;
mod pipes;
mod shrink;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use symcoll_core::{Failure, Halted, Result, Signature};
use symcoll_cpu::{Abroad, Address, Block, Change, Group, Member, Standing, Survivors};

use crate::books::Book;
use crate::frame::{Kind, News};
use crate::node::Node;
use crate::wire::Wire;

pub struct Team {
    node: Arc<Node>,
    id: u64,
    world_ranks: Box<[usize]>,
    /// The world ranks of the members on other hosts.
    abroad: Arc<[usize]>,
}

impl Team {
    pub fn new(node: Arc<Node>, id: u64, world_ranks: &[usize]) -> Self {
        let abroad =
            world_ranks.iter().copied().filter(|&member| node.lifelines.reaches(member)).collect();
        Self { node, id, world_ranks: world_ranks.into(), abroad }
    }

    fn with<R>(&self, work: impl FnOnce(&mut Book, &mut Wire) -> R) -> R {
        self.node.with(|state| {
            let book = state.teams.entry(self.id).or_default();
            let outcome = work(book, &mut state.wire);
            state.alerted.extend(book.alert.is_some().then_some(self.id));
            outcome
        })
    }

    fn kind(&self, news: News) -> Kind {
        Kind::Team { id: self.id, news }
    }
}

impl Abroad for Team {
    fn attach(&self, group: &Arc<Group>) {
        self.with(|book, _| {
            (book.group, book.call) =
                (Arc::downgrade(group), self.node.settings.first_call.saturating_sub(1))
        });
    }

    fn progress(&self) {
        self.node.is_driven.store(true, Relaxed);
        self.node.progress();
    }

    fn rest(&self) {
        self.node.rest();
    }

    fn standing(&self, rank: usize) -> Standing {
        let peer = self.world_ranks[rank];
        // A rank raises its flags before it ends, so they are read after.
        let standing = self.node.lifelines.standing(peer);
        let flags = self.with(|book, _| book.peers.get(&peer).map_or(0, |peer| peer.flags));
        Standing { flags, pid: self.node.pids[peer], ..standing }
    }

    fn announce(&self, flags: u32) {
        self.with(|book, wire| {
            let news = self.kind(News::Flags { flags, calls: book.call });
            self.abroad.iter().for_each(|&peer| wire.send(peer, news, &[]));
        });
    }

    fn report(&self, failure: &Failure) {
        let bytes = postcard::to_allocvec(failure).unwrap_or_default();
        self.node.has_failed.store(true, Relaxed);
        self.node.with(|state| {
            self.abroad
                .iter()
                .for_each(|&peer| state.wire.send(peer, self.kind(News::Failed), &bytes));
            state.windows.fail(self.id);
        });
    }

    fn expose(&self, group: &Group, block: &Arc<Block>) -> Arc<dyn Any + Send + Sync> {
        Arc::new(self.expose_window(group, block))
    }

    fn put(
        &self,
        group: &Group,
        rank: usize,
        target: Address,
        source: &[u8],
        signal: Option<Change>,
    ) -> Result<(), Halted> {
        self.write(group, rank, target, source, signal)
    }

    fn get(
        &self,
        group: &Group,
        rank: usize,
        target: &mut [u8],
        source: Address,
    ) -> Result<(), Halted> {
        self.read(group, rank, target, source)
    }

    fn update(&self, group: &Group, rank: usize, change: Change) -> Result<u64, Halted> {
        self.change(group, rank, change)
    }

    fn quiet(&self, group: &Group) -> Result<(), Halted> {
        self.complete_writes(group)
    }

    fn write_pipe(&self, rank: usize, bytes: &[u8]) -> usize {
        self.fill_pipe(self.world_ranks[rank], bytes)
    }

    fn flush_pipe(&self, rank: usize) {
        self.send_pipe(rank);
    }

    fn read_pipe(&self, rank: usize, bytes: &mut [u8]) -> usize {
        self.drain_pipe(self.world_ranks[rank], bytes)
    }

    fn begin(&self, signature: Signature) {
        self.with(|book, wire| book.begin(wire, self.id, signature));
    }

    fn call(&self) -> u64 {
        self.with(|book, _| book.call)
    }

    fn call_roll(&self, group: &Group) {
        let is_there =
            |&rank: &usize| rank != group.rank() && group.absence(rank, Member::LEFT).is_none();
        for rank in (0..group.size()).filter(is_there) {
            self.with(|book, wire| {
                wire.send(self.world_ranks[rank], self.kind(News::Asks(book.claim())), &[])
            });
        }
    }

    fn latecomers(&self) -> Vec<usize> {
        self.with(|book, _| {
            let is_late = |&member: &usize| {
                member != self.node.rank
                    && book
                        .peers
                        .get(&member)
                        .is_none_or(|peer| peer.began.max(peer.held_up) < book.call)
            };
            (0..self.world_ranks.len()).filter(|&rank| is_late(&self.world_ranks[rank])).collect()
        })
    }

    fn set_waiting(&self, is_waiting: bool) {
        self.with(|book, _| book.is_waiting = is_waiting);
    }

    fn send(
        &self,
        group: &Group,
        rank: usize,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Halted> {
        self.send_message(group, rank, bytes, fill)
    }

    fn receive(
        &self,
        group: &Group,
        rank: usize,
        take: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Halted> {
        self.receive_message(group, rank, take)
    }

    fn flush(&self, group: &Group) -> Result<(), Halted> {
        self.flush_messages(group)
    }

    fn settle(&self, group: &Group) -> Result<(), Halted> {
        self.confirm_calls(group)
    }

    fn shrink(&self, group: &Group, offset: usize) -> Result<(u64, Survivors)> {
        self.agree_on_survivors(group, offset)
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if !self.node.is_inherited() {
            self.node.with(|state| (state.teams.remove(&self.id), state.retired.insert(self.id)));
        }
    }
}
