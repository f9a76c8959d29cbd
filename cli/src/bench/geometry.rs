//! What one rank passes to a collective, and what it must get back.

use std::ops::Range;

use symcoll::{Collective, Op, Team};
use symcoll_core::reference::Order;
use symcoll_core::topology::Topology;

use super::Case;
use super::arguments::Operation::*;
use super::pattern::Pattern;

/// One form of one case, on one rank.
pub struct Geometry {
    /// That of the reduction which this rank gets.
    order: Order,
    pub case: Case,
    /// Whether there is one buffer. A broadcast always has one.
    pub is_one_buffer: bool,
    /// Bytes in the larger buffer.
    pub whole: usize,
    rank: usize,
    block: usize,
    /// For alltoallv, the elements that go to and come from each rank.
    counts: Vec<usize>,
    /// The call with each root, worked out ahead so that only the call itself is timed.
    shapes: Vec<Shape>,
    root: usize,
}

/// The bytes that a call reads and writes, and their extent in place.
pub struct Shape {
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub both: usize,
}

impl Geometry {
    /// Whether each form of `case` is in place: out of place first, and then in place if it has that.
    pub fn forms(case: Case) -> &'static [bool] {
        if matches!(case.operation, Broadcast | Sendrecv) { &[false] } else { &[false, true] }
    }

    pub fn new(case: Case, in_place: bool, world: &Team) -> Self {
        let (rank, size) = (world.rank(), world.size());
        let hosts = Topology::new(world.hosts());
        let order =
            if case.operation == Scan { Order::up_to(&hosts, rank) } else { Order::of_all(&hosts) };
        let is_split = matches!(
            case.operation,
            Alltoall | Alltoallv | Allgather | ReduceScatter | Gather | Scatter
        );
        let (blocks, element) = (if is_split { size } else { 1 }, case.dtype.size());
        let block = case.bytes / element / blocks * element;
        let whole = block * blocks;
        let counts =
            Vec::from_iter((0..size).map(|peer| uneven(block / element, size, rank, peer)));

        let own = if in_place { rank * block..(rank + 1) * block } else { 0..block };
        let shape = |root: usize| {
            let (input, output) = match (case.operation, rank == root) {
                (Allgather, _) | (Gather, true) => (own.clone(), 0..whole),
                (ReduceScatter, _) | (Scatter, true) => (0..whole, own.clone()),
                (Gather | Reduce, false) => (0..block, 0..0),
                (Scatter | Broadcast, false) => (0..0, 0..block),
                _ => (0..whole, 0..whole),
            };
            Shape { both: input.end.max(output.end), input, output }
        };
        let (shapes, is_one_buffer) =
            ((0..size).map(shape).collect(), in_place || case.operation == Broadcast);
        Self { order, case, is_one_buffer, whole, rank, block, counts, shapes, root: 0 }
    }

    /// Chooses the root of a call.
    pub fn begin(&mut self, turn: usize) {
        self.root = self.case.root.unwrap_or(turn % self.shapes.len());
    }

    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shapes[self.root]
    }

    /// `None` for sendrecv.
    #[inline]
    pub fn collective(&self) -> Option<Collective<'_>> {
        let (root, op, counts) = (self.root, self.case.op.unwrap_or(Op::Sum), &self.counts[..]);
        Some(match self.case.operation {
            Allreduce => Collective::Allreduce(op),
            Broadcast => Collective::Broadcast { root },
            Alltoall => Collective::Alltoall,
            Alltoallv => Collective::Alltoallv { send: counts, receive: counts },
            Allgather => Collective::Allgather,
            ReduceScatter => Collective::ReduceScatter(op),
            Reduce => Collective::Reduce { op, root },
            Gather => Collective::Gather { root },
            Scatter => Collective::Scatter { root },
            Scan => Collective::Scan(op),
            _ => return None,
        })
    }

    /// Fills the input buffer for a call that will be verified.
    pub fn write_input(&self, buffer: &mut [u8]) {
        buffer[..self.whole].fill(0);
        Pattern::input(self.case.dtype, self.rank).write(&mut buffer[self.shape().input.clone()]);
    }

    /// How many elements of the output buffer are wrong after such a call.
    pub fn count_wrong(&self, buffer: &[u8]) -> usize {
        let Case { operation, dtype, op, .. } = self.case;
        let (&Self { rank, root, block, .. }, size) = (self, self.shapes.len());
        let wrong = |bytes: &[u8], ranks, offset| {
            Pattern::result(dtype, op, ranks, &self.order).count_wrong(bytes, offset)
        };
        let pair = |from, to| match operation {
            Alltoallv => uneven(block / dtype.size(), size, from, to) * dtype.size(),
            _ => block,
        };
        let (mut result, previous) =
            (&buffer[self.shape().output.clone()], (rank + size - 1) % size);
        match operation {
            Allreduce | Reduce => wrong(result, 0..size, 0),
            Scan => wrong(result, 0..rank + 1, 0),
            ReduceScatter => wrong(result, 0..size, rank * block),
            Broadcast => wrong(result, root..root + 1, 0),
            Scatter => wrong(result, root..root + 1, rank * block),
            Sendrecv => wrong(result, previous..previous + 1, 0),
            _ => (0..size)
                .map(|from| {
                    let is_dealt = matches!(operation, Alltoall | Alltoallv);
                    let offset =
                        if is_dealt { (0..rank).map(|to| pair(from, to)).sum() } else { 0 };
                    wrong(
                        result.split_off(..pair(from, rank)).unwrap_or_default(),
                        from..from + 1,
                        offset,
                    )
                })
                .sum(),
        }
    }
}

/// Counts that rise from half the mean to one and a half times it, and add up to `size * mean`.
fn uneven(mean: usize, size: usize, from: usize, to: usize) -> usize {
    let place = (from + to) % size;
    match (2 * place + 1).cmp(&size) {
        std::cmp::Ordering::Less => mean - mean / 2,
        std::cmp::Ordering::Equal => mean,
        std::cmp::Ordering::Greater => mean + mean / 2,
    }
}
