//! What this backend needs of a network, where a team spans hosts.
//!
//! Ranks here are those of the team, and each is on another host unless it says otherwise.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use symcoll_core::hosts::Hosts;
use symcoll_core::{DType, Failure, Halted, Result, Signature, Update};

use crate::{Bell, Block, Group};

/// One rank's link to the other hosts of its job. Dropping it ends the rank, as they see it.
pub trait Network: Send + Sync {
    /// Starts to serve them. It rings `bell` whenever something has come.
    fn start(&self, bell: Bell) -> Result<()>;

    /// This rank's side of the team called `id`, whose members have these ranks in the world.
    fn team(&self, id: u64, world_ranks: &[usize]) -> Box<dyn Abroad>;

    /// Tells them that when this rank exits, it will have meant to.
    fn expect_exit(&self);
}

/// Where a rank stands in a job that spans hosts.
pub struct Placement {
    /// Its rank in the world.
    pub rank: usize,
    /// The world's hosts.
    pub hosts: Hosts,
    /// Its link to the others.
    pub network: Box<dyn Network>,
}

/// How a member stands, wherever it is.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// The flags that it has raised on the team.
    pub flags: u32,
    /// Whether it will do nothing more, on any team.
    pub has_ended: bool,
    /// Whether it said that it would end.
    pub has_closed: bool,
    /// Whether its host has stopped answering.
    pub is_cut_off: bool,
    /// Its process, on its own host.
    pub pid: u32,
}

/// A position in a window, on whichever rank it is sent to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Address {
    /// The window's key.
    pub key: u64,
    /// Bytes from its start.
    pub offset: usize,
}

/// An atomic operation, with its operands as words.
pub type Change = (Address, DType, Update<u64>);

/// The members of a team that has shrunk: each one's old rank, and the offset that it reserved.
pub type Survivors = Vec<(usize, usize)>;

/// One rank's side of a team that spans hosts. What it sends to one rank arrives in order.
pub trait Abroad: Send + Sync {
    /// Gives it the group to fail when another host does.
    fn attach(&self, group: &Arc<Group>);

    /// Takes in whatever has come.
    fn progress(&self);

    /// Says that the caller of [`Self::progress`] is about to sleep.
    fn rest(&self);

    /// How `rank` stands.
    fn standing(&self, rank: usize) -> Standing;

    /// Tells the other hosts of flags that this rank has raised.
    fn announce(&self, flags: u32);

    /// Tells them that the team has failed.
    fn report(&self, failure: &Failure);

    /// Lets them reach this rank's part of `block`, until every member has dropped what this returns.
    fn expose(&self, group: &Group, block: &Arc<Block>) -> Arc<dyn Any + Send + Sync>;

    /// Writes `source` at `target`, and then makes `signal`.
    fn put(
        &self,
        group: &Group,
        rank: usize,
        target: Address,
        source: &[u8],
        signal: Option<Change>,
    ) -> Result<(), Halted>;

    /// Fills `target` from `source`.
    fn get(
        &self,
        group: &Group,
        rank: usize,
        target: &mut [u8],
        source: Address,
    ) -> Result<(), Halted>;

    /// Makes `change`, and returns the earlier value.
    fn update(&self, group: &Group, rank: usize, change: Change) -> Result<u64, Halted>;

    /// Waits until earlier puts have landed.
    fn quiet(&self, group: &Group) -> Result<(), Halted>;

    /// As [`Pipes::write`](symcoll_core::Pipes::write).
    fn write_pipe(&self, rank: usize, bytes: &[u8]) -> usize;

    /// As [`Pipes::flush`](symcoll_core::Pipes::flush).
    fn flush_pipe(&self, rank: usize);

    /// As [`Pipes::read`](symcoll_core::Pipes::read). It gives the room back too.
    fn read_pipe(&self, rank: usize, bytes: &mut [u8]) -> usize;

    /// Starts this rank's next collective, which is compared with that of any rank that it hears from.
    fn begin(&self, signature: Signature);

    /// The number of the latest collective.
    fn call(&self) -> u64;

    /// Asks every member, on any host, to say when it has begun that collective.
    fn call_roll(&self, group: &Group);

    /// The members that have yet to say so, apart from those that are waiting in an earlier one.
    fn latecomers(&self) -> Vec<usize>;

    /// Notes whether this rank is in a slow wait within a collective.
    fn set_waiting(&self, is_waiting: bool);

    /// Sends a message of that collective, whose `bytes` come from `fill`.
    fn send(
        &self,
        group: &Group,
        rank: usize,
        bytes: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Halted>;

    /// Waits for the next such message from `rank`, and gives it to `take`.
    fn receive(
        &self,
        group: &Group,
        rank: usize,
        take: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Halted>;

    /// Waits until the network has taken this rank's messages, so that it may turn to other work.
    fn flush(&self, group: &Group) -> Result<(), Halted>;

    /// Waits until every rank that was sent a message has made the same call.
    fn settle(&self, group: &Group) -> Result<(), Halted>;

    /// Agrees with the other members that call this, on any host, on the id and members of their new
    /// team. `offset` is what this rank has reserved for it.
    fn shrink(&self, group: &Group, offset: usize) -> Result<(u64, Survivors)>;
}
