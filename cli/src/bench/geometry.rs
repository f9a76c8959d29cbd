//! What one rank passes to a collective, and what it must get back. In a sendrecv, and in a device's
//! put_signal, each rank sends its whole input to the next rank.

use std::ops::Range;

use symcoll::{Collective, Op, Result, Team};
use symcoll_core::CallKind::{self, *};
use symcoll_core::executor::Extents;
use symcoll_core::reference::Order;
use symcoll_core::topology::Topology;

use super::arguments::Case;
use super::pattern::Pattern;

/// The arguments of one case, on one rank.
pub struct Geometry {
    pub case: Case,
    /// Whether one buffer is both input and output. A broadcast always has just one.
    pub is_one_buffer: bool,
    /// Bytes in the larger buffer.
    pub whole: usize,
    kind: Option<CallKind>,
    /// The order in which this rank's result is reduced.
    order: Order,
    rank: usize,
    /// Elements in a block.
    count: usize,
    /// For alltoallv, the elements that go to and come from each rank.
    counts: Vec<usize>,
    /// By root, the bytes that the call reads and writes. They are worked out ahead of the timing.
    extents: Vec<Extents>,
    root: usize,
}

impl Geometry {
    pub fn new(case: Case, world: &Team) -> Result<Self> {
        let (rank, size, kind) = (world.rank(), world.size(), case.operation.kind());
        let hosts = Topology::new(world.hosts());
        let order =
            if kind == Some(Scan) { Order::up_to(&hosts, rank) } else { Order::of_all(&hosts) };
        let (whole, element) = (case.used_bytes(size), case.dtype.size());
        let count = whole / element / case.blocks(size);
        let counts = Vec::from_iter((0..size).map(|peer| uneven(count, size, rank, peer)));
        let extents = |root| {
            // A sendrecv has the buffers of an allreduce.
            let collective =
                Collective::of(kind.unwrap_or(Allreduce), Op::Sum, root, &counts, &counts);
            let needs = collective.needs(count, rank, size)?;
            let [input, output] = [needs.input, needs.output].map(|length| {
                let is_inner = case.in_place && length < needs.input.max(needs.output);
                let start = if is_inner { needs.inner } else { 0 };
                start * element..(start + length.unwrap_or(0)) * element
            });
            Ok(Extents { input, output })
        };
        let extents = (0..size).map(extents).collect::<Result<_>>()?;
        let is_one_buffer = case.in_place || kind == Some(Broadcast);
        Ok(Self { case, is_one_buffer, whole, kind, order, rank, count, counts, extents, root: 0 })
    }

    /// Chooses the root of the next call.
    pub fn begin(&mut self, turn: usize) {
        self.root = self.case.root.unwrap_or(turn % self.extents.len());
    }

    #[inline]
    pub fn extents(&self) -> &Extents {
        &self.extents[self.root]
    }

    /// The call to make, if the case is a collective that moves data.
    #[inline]
    pub fn collective(&self) -> Option<Collective<'_>> {
        let op = self.case.op.unwrap_or(Op::Sum);
        Some(Collective::of(self.kind?, op, self.root, &self.counts, &self.counts))
    }

    /// Fills the input buffer for a call that will be verified.
    pub fn write_input(&self, buffer: &mut [u8]) {
        buffer[..self.whole].fill(0);
        Pattern::input(self.case.dtype, self.rank).write(&mut buffer[self.extents().input.clone()]);
    }

    /// How many elements of the output buffer are wrong after such a call.
    pub fn count_wrong(&self, buffer: &[u8]) -> usize {
        let Self { case: Case { dtype, op, .. }, kind, rank, root, count, .. } = *self;
        let (size, mut result) = (self.extents.len(), &buffer[self.extents().output.clone()]);
        let sent = |from, to| match kind {
            Some(Alltoallv) => uneven(count, size, from, to) * dtype.size(),
            _ => count * dtype.size(),
        };
        // Checks the result's next block, which comes from the inputs of `ranks`.
        let mut check = |ranks: Range<usize>| {
            let block = result.split_off(..sent(ranks.start, rank)).unwrap_or_default();
            let is_scattered = matches!(kind, Some(Alltoall | Alltoallv | ReduceScatter | Scatter));
            let offset = (0..rank).filter(|_| is_scattered).map(|to| sent(ranks.start, to)).sum();
            Pattern::result(dtype, op, ranks, &self.order).count_wrong(block, offset)
        };
        let previous = (rank + size - 1) % size;
        match kind {
            Some(Allreduce | Reduce | ReduceScatter) => check(0..size),
            Some(Scan) => check(0..rank + 1),
            Some(Broadcast | Scatter) => check(root..root + 1),
            Some(_) => (0..size).map(|from| check(from..from + 1)).sum(),
            None => check(previous..previous + 1),
        }
    }
}

/// An alltoallv's count between two ranks. It is the same in both directions, and lies between half
/// the `mean` and one and a half times it. Each rank's counts add up to `size * mean`.
fn uneven(mean: usize, size: usize, from: usize, to: usize) -> usize {
    match (2 * ((from + to) % size) + 1).cmp(&size) {
        std::cmp::Ordering::Less => mean - mean / 2,
        std::cmp::Ordering::Equal => mean,
        std::cmp::Ordering::Greater => mean + mean / 2,
    }
}
