//! The windows that other hosts may reach, and what they do to them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use symcoll_core::executor::MAX_MESSAGE;
use symcoll_core::{Scalar, with_type};
use symcoll_runtime::memory::Block;
use symcoll_runtime::{Address, Change};

use crate::frame::{Kind, Request};
use crate::wire::Wire;

/// This rank's part of a window. It is kept, even if this rank has dropped it, while any holder remains.
pub struct Exposed {
    pub team: u64,
    pub block: Arc<Block>,
    pub local_rank: usize,
    /// The members on other hosts that have yet to drop it, by world rank.
    pub holders: Vec<usize>,
    /// Whether its team has failed. A holder may not have heard yet, so it is still served.
    pub has_failed: bool,
}

/// By key.
#[derive(Default)]
pub struct Windows(pub BTreeMap<u64, Exposed>);

impl Windows {
    pub fn put(&self, target: Address, bytes: &[u8], signal: Option<Change>) {
        if let Some(window) = self.holding(target, bytes.len()) {
            window.block.write(window.local_rank, target.offset, bytes);
            signal.and_then(|signal| self.change(signal));
        }
    }

    /// The reply is empty if there is no such window.
    pub fn answer(&self, wire: &mut Wire, peer: usize, request_id: u64, request: Request) {
        let reply = Kind::Reply { request_id };
        match request {
            Request::Get { source, bytes } => {
                match self.holding(source, bytes).filter(|_| bytes <= MAX_MESSAGE) {
                    Some(window) => wire.send_with(peer, reply, bytes, |room| {
                        window.block.read(window.local_rank, source.offset, room)
                    }),
                    None => wire.send(peer, reply, &[]),
                }
            }
            Request::Update(change) => {
                wire.send(peer, reply, bytemuck::cast_slice(self.change(change).as_slice()))
            }
            Request::Ping => wire.send(peer, reply, &[]),
        }
    }

    pub fn fail(&mut self, team: u64) {
        self.0.values_mut().for_each(|window| window.has_failed |= window.team == team);
    }

    /// Whether another host may yet need one.
    pub fn are_needed(&self) -> bool {
        self.0.values().any(|window| !window.has_failed)
    }

    /// Forgets each holder for which `has_let_go`, given its window's key and team.
    pub fn release(&mut self, has_let_go: impl Fn(u64, u64, usize) -> bool) {
        self.0.retain(|&key, window| {
            window.holders.retain(|&holder| !has_let_go(key, window.team, holder));
            !window.holders.is_empty()
        });
    }

    fn change(&self, (at, dtype, update): Change) -> Option<u64> {
        let Exposed { block, local_rank, .. } =
            self.holding(at, dtype.size()).filter(|_| at.offset.is_multiple_of(dtype.size()))?;
        with_type!(dtype, T in atomics => Some(block.update(*local_rank, at.offset, update.map(T::from_word), SeqCst).to_word()), None)
    }

    fn holding(&self, at: Address, bytes: usize) -> Option<&Exposed> {
        self.0.get(&at.key).filter(|window| at.offset.saturating_add(bytes) <= window.block.bytes())
    }
}
