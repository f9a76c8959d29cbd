//! One call to check, and what it must produce.

use std::ops::Range;

use symcoll_core::steps::Platform;
use symcoll_core::{Algorithm, CallKind, DType, Op};

use super::Flaw;
use crate::select::Table;
use crate::{Call, Collective, Lengths};

/// Which ranks have their buffers in symmetric memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// All of them.
    Symmetric,
    /// None.
    Private,
    /// All but rank 1.
    Mixed,
}

/// One collective call of every rank.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// Which collective.
    pub kind: CallKind,
    /// The type of the elements.
    pub dtype: DType,
    /// Elements in the buffer, or in each block of it. Uneven blocks have up to this many.
    pub count: usize,
    /// Whether ranks outnumber cores, which changes some choices.
    pub is_crowded: bool,
    /// Whether uneven blocks are full, half and empty, or differ by an element or two.
    pub is_ragged: bool,
    /// The root, if the collective has one.
    pub root: usize,
    /// Whether the input and output are one buffer.
    pub in_place: bool,
    /// Where the buffers are.
    pub memory: Memory,
    /// The algorithm to force, or `None` for the table's choice.
    pub algorithm: Option<Algorithm>,
}

/// Output bytes that must be the reduction of the inputs of `ranks`, from `offset` on.
pub struct Expected {
    pub output: Range<usize>,
    pub ranks: Range<usize>,
    pub offset: usize,
}

impl Scenario {
    pub(super) fn table(&self, size: usize) -> Table {
        Table::new(
            Platform { crowded: self.is_crowded, first_cache: 48 << 10, forced: self.algorithm },
            size,
        )
    }

    pub(super) fn is_symmetric(&self, rank: usize) -> bool {
        self.memory == Memory::Symmetric || (self.memory == Memory::Mixed && rank != 1)
    }

    /// Elements in the block that `from` sends to `to`.
    fn block(&self, from: usize, to: usize) -> usize {
        let thirds = |seed: usize| match self.is_ragged {
            true => self.count * (2 - seed % 3) / 2,
            false => self.count.saturating_sub(seed % 3),
        };
        match self.kind {
            CallKind::Alltoallv if self.in_place => thirds(from + to),
            CallKind::Alltoallv => thirds(2 * from + to),
            CallKind::Allgatherv => thirds(from),
            CallKind::ReduceScatterv => thirds(to),
            _ => self.count,
        }
    }

    /// Calls `with` on the checked call of `rank`.
    pub(super) fn with_call<R>(
        &self,
        rank: usize,
        size: usize,
        with: impl FnOnce(&Call) -> R,
    ) -> Result<R, Flaw> {
        use CallKind::*;
        let send = Vec::from_iter((0..size).map(|to| self.block(rank, to)));
        let receive = Vec::from_iter((0..size).map(|from| self.block(from, rank)));
        let (sent, received) = (send.iter().sum(), receive.iter().sum());
        let (op, root, count) = (Op::Sum, self.root, self.count);
        let at_root = |elements| if rank == root { elements } else { 0 };
        let (collective, input, output) = match self.kind {
            Allreduce => (Collective::Allreduce(op), count, count),
            Broadcast => (Collective::Broadcast { root }, count, count),
            Alltoall => (Collective::Alltoall, sent, received),
            Alltoallv => (Collective::Alltoallv { send: &send, receive: &receive }, sent, received),
            Allgather => (Collective::Allgather, count, received),
            Allgatherv => (Collective::Allgatherv(&receive), receive[rank], received),
            ReduceScatter => (Collective::ReduceScatter(op), sent, count),
            ReduceScatterv => (Collective::ReduceScatterv(op, &send), sent, send[rank]),
            Reduce => (Collective::Reduce { op, root }, count, count),
            Gather => (Collective::Gather { root }, count, at_root(received)),
            Scatter => (Collective::Scatter { root }, at_root(sent), count),
            Scan => (Collective::Scan(op), count, count),
            Barrier | Buffer | Window | Split | Refused => (Collective::Barrier, 0, 0),
        };
        let lengths = match self.in_place {
            true => Lengths::InPlace(input.max(output) * self.dtype.size()),
            false => Lengths::Apart(input * self.dtype.size(), output * self.dtype.size()),
        };
        let call = Call::new(collective, self.dtype, lengths, rank, size);
        call.map(|call| with(&call)).map_err(|error| Flaw::Wrong(error.to_string()))
    }

    /// What `rank` must end up with. This restates each collective, apart from its algorithms.
    pub(super) fn expected(&self, rank: usize, size: usize) -> Vec<Expected> {
        use CallKind::*;
        let bytes = |from, to| self.block(from, to) * self.dtype.size();
        // Blocks repeat every three ranks, so a sum over the first `to` takes three terms.
        let sent_before = |from, to: usize| {
            (0..3).map(|phase| bytes(from, phase) * (to + 2 - phase).div_euclid(3)).sum()
        };
        let whole = |ranks, offset| vec![Expected { output: 0..bytes(0, rank), ranks, offset }];
        let from_each = |offset: &dyn Fn(usize) -> usize| {
            let mut end = 0;
            Vec::from_iter((0..size).map(|from| {
                let start = end;
                end = start + bytes(from, rank);
                Expected { output: start..end, ranks: from..from + 1, offset: offset(from) }
            }))
        };
        match self.kind {
            Reduce | Gather if rank != self.root => Vec::new(),
            Allreduce | Reduce => whole(0..size, 0),
            Scan => whole(0..rank + 1, 0),
            Broadcast => whole(self.root..self.root + 1, 0),
            Scatter => whole(self.root..self.root + 1, sent_before(self.root, rank)),
            ReduceScatter | ReduceScatterv => whole(0..size, sent_before(0, rank)),
            Allgather | Allgatherv | Gather => from_each(&|_| 0),
            Alltoall | Alltoallv => from_each(&|from| sent_before(from, rank)),
            Barrier | Buffer | Window | Split | Refused => Vec::new(),
        }
    }

    /// The fewest bytes that must come to the busiest rank, in any algorithm.
    pub fn lower_bound(&self, size: usize) -> usize {
        let bytes = self.count * self.dtype.size();
        let needed = |rank: usize| -> usize {
            let foreign = |part: &&Expected| part.ranks != (rank..rank + 1);
            self.expected(rank, size).iter().filter(foreign).map(|part| part.output.len()).sum()
        };
        match self.kind {
            // Each element takes `size - 1` transfers to reduce, and as many to hand out.
            CallKind::Allreduce => 2 * (size - 1) * bytes / size,
            CallKind::ReduceScatter => (size - 1) * bytes,
            CallKind::ReduceScatterv => {
                (0..size).map(|to| self.block(0, to) * self.dtype.size()).sum::<usize>()
                    * (size - 1)
                    / size
            }
            _ => (0..size).map(needed).max().unwrap_or(0),
        }
    }
}
