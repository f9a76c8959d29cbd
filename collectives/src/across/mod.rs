//! Collectives across hosts: within each host, between hosts, and within each host again.
//!
//! The parts within a host are the usual collectives. Between hosts only one *leader* for each
//! speaks, so a host sends its share once however many ranks it has. Leaders follow the tree of
//! hosts if a call is small, and otherwise each exchanges its share directly with every other.
//! Long buffers go tile by tile.

mod alltoall;
mod copies;
mod leaders;
mod reductions;
mod tree;

use std::ops::Range;

use symcoll_core::hosts::Hosts;
use symcoll_core::pieces::{MAX_MESSAGE, Piece, SCRATCH, Store};
use symcoll_core::steps::LINE;
use symcoll_core::{DType, Halted, Op};

use crate::blocks::{Even, Uneven};
use crate::{Call, Collective};

/// Word that a step went well, or that the team has failed.
pub type Step = Result<(), Halted>;

/// One rank's side of one collective across hosts.
///
/// A reduction's inputs are *admitted* to accumulators, which are *folded*, and at last *finished*.
pub trait Tiers {
    /// Makes a collective call among the ranks of this host, numbered by seat.
    fn within(&mut self, collective: Collective, dtype: DType, input: Piece, output: Piece)
    -> Step;

    /// Sends `pieces` as one message to a rank on another host. They may be reused at once.
    fn send(&mut self, rank: usize, pieces: &[Piece]) -> Step;

    /// Fills `pieces` from that rank's next message.
    fn receive(&mut self, rank: usize, pieces: &[Piece]) -> Step;

    /// Folds that rank's next message with `own`.
    fn receive_folded(&mut self, rank: usize, own: Piece, target: Piece) -> Step;

    /// Copies, unless both are the same bytes.
    fn copy(&mut self, source: Piece, target: Piece);

    /// Widens inputs, and scales them.
    fn admit(&mut self, source: Piece, target: Piece);

    /// Combines two pieces of accumulators.
    fn fold(&mut self, left: Piece, right: Piece, target: Piece);

    /// Divides the total of so many `inputs`, if it is an average, and narrows it.
    fn finish(&mut self, source: Piece, target: Piece, inputs: usize);
}

/// The sizes by which calls are cut up and algorithms chosen, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The longest message.
    pub message: usize,
    /// The most that a leader handles at a time.
    pub tile: usize,
    /// What a network moves in the time that sending one more message takes.
    pub overhead: usize,
    /// Pieces are multiples of this, which holds whole accumulators.
    pub grain: usize,
}

impl Sizes {
    /// Those of a real call.
    pub const REAL: Self =
        Self { message: MAX_MESSAGE, tile: SCRATCH / 4, overhead: 32 << 10, grain: LINE };
}

/// Runs the part of `call` that falls to `rank`.
pub fn run(tiers: &mut impl Tiers, hosts: &Hosts, rank: usize, call: &Call, sizes: Sizes) -> Step {
    let (root, op) = (call.collective.root(), call.collective.op().unwrap_or(Op::Sum));
    let mut me = Rank {
        tiers,
        hosts,
        rank,
        host: hosts.host(rank),
        root,
        dtype: call.dtype,
        op,
        sizes,
        scratch: 0,
    };
    let (bytes, uneven) = (call.bytes, |counts| Uneven::new(counts, call.dtype.size()));
    match call.collective {
        Collective::Barrier | Collective::Allreduce(_) | Collective::Reduce { .. } => {
            me.reduce(bytes)
        }
        Collective::ReduceScatter(_) => me.reduce_scatter(&Even(bytes)),
        Collective::ReduceScatterv(_, counts) => me.reduce_scatter(&uneven(counts)),
        Collective::Scan(_) => me.scan(bytes),
        Collective::Broadcast { .. } => me.broadcast(bytes),
        Collective::Allgather | Collective::Gather { .. } => me.gather(&Even(bytes)),
        Collective::Allgatherv(counts) => me.gather(&uneven(counts)),
        Collective::Scatter { .. } => me.scatter(&Even(bytes)),
        Collective::Alltoall => me.alltoall(bytes),
        Collective::Alltoallv { send, receive } => me.exchange(&uneven(send), &uneven(receive)),
    }
}

/// One rank, in the middle of one call.
struct Rank<'a, T> {
    tiers: &'a mut T,
    hosts: &'a Hosts,
    rank: usize,
    host: usize,
    root: Option<usize>,
    dtype: DType,
    op: Op,
    sizes: Sizes,
    /// Bytes of scratch memory that this tile has taken.
    scratch: usize,
}

impl<'a, T: Tiers> Rank<'a, T> {
    /// The ranks of this host.
    fn neighbours(&self) -> &'a [usize] {
        self.hosts.members(self.host)
    }

    fn is_alone(&self) -> bool {
        self.neighbours().len() == 1
    }

    /// The root leads its host. The last rank leads any other, since a scan leaves it the total.
    fn leader(&self, host: usize) -> usize {
        let members = self.hosts.members(host);
        self.root
            .filter(|&root| self.hosts.host(root) == host)
            .unwrap_or(members[members.len() - 1])
    }

    fn leads(&self) -> bool {
        self.leader(self.host) == self.rank
    }

    fn leader_seat(&self) -> usize {
        self.hosts.seat(self.leader(self.host))
    }

    /// Whether this rank is the root, or the call has none.
    fn is_root(&self) -> bool {
        self.root.is_none_or(|root| root == self.rank)
    }

    fn take(&mut self, bytes: usize) -> Piece {
        let start = self.scratch;
        self.scratch += bytes.next_multiple_of(self.sizes.grain);
        Store::Scratch.piece(start..start + bytes)
    }

    /// Runs `body` for each tile of `length` in `bytes`. An empty buffer has one, to carry the call.
    fn each_tile(
        &mut self,
        bytes: usize,
        length: usize,
        mut body: impl FnMut(&mut Self, Range<usize>) -> Step,
    ) -> Step {
        (0..bytes.max(1)).step_by(length).try_for_each(|start| {
            self.scratch = 0;
            body(self, start..bytes.min(start + length))
        })
    }

    /// How much of each rank's block goes in one tile, if each byte of it grows to `width`.
    fn piece_length(&self, width: usize) -> usize {
        let Sizes { message, tile, grain, .. } = self.sizes;
        (message / self.hosts.widest()).min(tile / self.hosts.size()) / grain * grain / width
    }

    /// Copies the leader's `source` to every neighbour's `target`.
    fn tell_neighbours(&mut self, source: Piece, target: Piece) -> Step {
        if self.is_alone() {
            self.tiers.copy(source, target);
            return Ok(());
        }
        self.tiers.within(
            Collective::Broadcast { root: self.leader_seat() },
            DType::U8,
            source,
            target,
        )
    }

    /// Copies each neighbour's `own` piece into the leader's `all`, where they have these `lengths`.
    fn collect_from_neighbours(&mut self, own: Piece, all: Piece, lengths: &[usize]) -> Step {
        let (send, receive) = self.spokes(own, lengths);
        self.trade(&send, own, &receive, if self.leads() { all } else { Piece::NONE })
    }

    /// The reverse of [`Self::collect_from_neighbours`].
    fn deal_to_neighbours(&mut self, all: Piece, lengths: &[usize], own: Piece) -> Step {
        let (receive, send) = self.spokes(own, lengths);
        self.trade(&send, if self.leads() { all } else { Piece::NONE }, &receive, own)
    }

    /// By seat: the bytes between this rank's `own` piece and the leader, and between the leader's
    /// pieces and everyone.
    fn spokes(&self, own: Piece, lengths: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let mut to_leader = vec![0; lengths.len()];
        to_leader[self.leader_seat()] = own.bytes;
        (to_leader, if self.leads() { lengths.into() } else { vec![0; lengths.len()] })
    }

    fn trade(&mut self, send: &[usize], input: Piece, receive: &[usize], output: Piece) -> Step {
        if self.is_alone() {
            self.tiers.copy(input, output);
            return Ok(());
        }
        self.tiers.within(Collective::Alltoallv { send, receive }, DType::U8, input, output)
    }
}

/// The part of `block` that is in the tile `within`, which counts from its start.
fn clip(block: Range<usize>, within: &Range<usize>) -> Range<usize> {
    block.end.min(block.start + within.start)..block.end.min(block.start + within.end)
}
