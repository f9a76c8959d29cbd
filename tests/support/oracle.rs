//! Makes one collective call, with guard bytes around its buffers, and checks every byte against a
//! plain serial reference.

use std::ops::Range;

use symcoll::{Collective, DType, Op, Result};
use symcoll_core::CallKind;
use symcoll_core::reference::{self, Order};
use symcoll_core::topology::Topology;

use super::backend::Backend;

/// Elements after which an input repeats, so that a long reference is quick. It is prime.
const PERIOD: usize = 4099;
const GUARD: usize = 64;
const GUARD_BYTE: u8 = 0xa5;

pub const KINDS: [CallKind; 12] = CallKind::COLLECTIVES;

/// The element for a rank, an index and a seed.
pub type Values = fn(usize, usize, u64) -> f64;

/// What all ranks agree on in a call.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub kind: CallKind,
    pub dtype: DType,
    pub op: Op,
    /// Elements in the buffer or in each block; for uneven blocks, the most.
    pub count: usize,
    pub root: usize,
    /// Picks the data, and the uneven counts.
    pub seed: u64,
    /// Replaces the seeded data.
    pub values: Option<Values>,
}

/// What each rank chooses for itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub symmetric: bool,
    pub in_place: bool,
    /// Bytes by which the buffers are shifted from a cache line.
    pub shift: usize,
}

/// An input and an output of either kind of memory.
pub struct Arena<B: Backend>([[B::Memory; 2]; 2]);

impl<B: Backend> Arena<B> {
    pub fn new(backend: &B, bytes: usize) -> Result<Self> {
        let one = |symmetric| backend.allocate(bytes + 4 * GUARD, symmetric);
        Ok(Self([[one(false)?, one(false)?], [one(true)?, one(true)?]]))
    }

    /// Makes the call, checks it, and returns this rank's output.
    pub fn run(&mut self, backend: &B, spec: Spec, placement: Placement) -> Result<Vec<u8>> {
        use CallKind::*;
        let (rank, size, element) =
            (backend.team().rank(), backend.team().size(), spec.dtype.size());
        let send = Vec::from_iter((0..size).map(|to| spec.block(rank, to)));
        let receive = Vec::from_iter((0..size).map(|from| spec.block(from, rank)));
        let Spec { op, root, .. } = spec;
        let (collective, input_count) = match spec.kind {
            Allreduce => (Collective::Allreduce(op), spec.count),
            Broadcast => (Collective::Broadcast { root }, spec.count),
            Alltoall => (Collective::Alltoall, spec.count * size),
            Alltoallv => {
                (Collective::Alltoallv { send: &send, receive: &receive }, send.iter().sum())
            }
            Allgather => (Collective::Allgather, spec.count),
            Allgatherv => (Collective::Allgatherv(&receive), receive[rank]),
            ReduceScatter => (Collective::ReduceScatter(op), spec.count * size),
            ReduceScatterv => (Collective::ReduceScatterv(op, &send), send.iter().sum()),
            Reduce => (Collective::Reduce { op, root }, spec.count),
            Gather => (Collective::Gather { root }, spec.count),
            Scatter => {
                (Collective::Scatter { root }, if rank == root { spec.count * size } else { 0 })
            }
            _ => (Collective::Scan(op), spec.count),
        };
        let (input, expected) = (
            spec.input(rank, 0..input_count),
            spec.expected(rank, &Topology::new(backend.team().hosts())),
        );

        // What each buffer holds before the call, and what it must hold after.
        let in_place = placement.in_place && (spec.kind != Alltoallv || send == receive);
        let (before, after) = if in_place {
            let own = |counts: &[usize]| counts[..rank].iter().sum::<usize>() * element;
            let (input_at, output_at) = match spec.kind {
                Allgather | Allgatherv | Gather if !expected.is_empty() => (own(&receive), 0),
                ReduceScatter | ReduceScatterv | Scatter if !input.is_empty() => (0, own(&send)),
                _ => (0, 0),
            };
            let mut before = vec![!GUARD_BYTE; input.len().max(expected.len())];
            before[input_at..][..input.len()].copy_from_slice(&input);
            let mut after = before.clone();
            after[output_at..][..expected.len()].copy_from_slice(&expected);
            (vec![before], vec![after])
        } else {
            (vec![input.clone(), vec![!GUARD_BYTE; expected.len()]], vec![input, expected.clone()])
        };

        let memory = &mut self.0[usize::from(placement.symmetric)];
        let span =
            |buffer: usize| GUARD + placement.shift..GUARD + placement.shift + before[buffer].len();
        for (buffer, bytes) in before.iter().enumerate() {
            let guarded = [&[GUARD_BYTE; GUARD][..], bytes, &[GUARD_BYTE; GUARD]].concat();
            backend.upload(&mut memory[buffer], placement.shift, &guarded);
        }
        let [first, second] = memory;
        backend.collective(
            collective,
            spec.dtype,
            (first, span(0)),
            (!in_place).then(|| (second, span(1))),
        )?;
        for (buffer, bytes) in after.iter().enumerate() {
            let found = backend
                .download(&memory[buffer], span(buffer).start - GUARD..span(buffer).end + GUARD)?;
            let (inside, guards) =
                (&found[GUARD..][..bytes.len()], [&found[..GUARD], &found[GUARD + bytes.len()..]]);
            let wrong = reference::differences(spec.dtype, inside, bytes);
            assert_eq!(
                wrong, 0,
                "elements of buffer {buffer} on rank {rank} of {size}: {spec:?} {placement:?}"
            );
            assert_eq!(
                guards, [[GUARD_BYTE; GUARD]; 2],
                "rank {rank} of {size}: {spec:?} {placement:?}"
            );
        }
        Ok(expected)
    }
}

impl Spec {
    pub fn new(kind: CallKind, dtype: DType, count: usize) -> Self {
        Self { kind, dtype, op: Op::Sum, count, root: 0, seed: count as u64, values: None }
    }

    /// Elements in the block that `from` sends to `to`. One rank is often idle, and the counts of
    /// half the alltoallv calls are symmetric, as working in place needs.
    fn block(&self, from: usize, to: usize) -> usize {
        let key = match self.kind {
            CallKind::Alltoallv if self.seed.is_multiple_of(3) && (from == 1 || to == 1) => {
                return 0;
            }
            CallKind::Alltoallv if self.seed.is_multiple_of(2) => from.min(to) << 16 | from.max(to),
            CallKind::Alltoallv => from << 16 | to,
            CallKind::Allgatherv => from,
            CallKind::ReduceScatterv => to,
            _ => return self.count,
        };
        match self.hash(key, usize::MAX) % 4 {
            0 => 0,
            1 => self.count,
            _ => self.hash(key, 0) as usize % (self.count + 1),
        }
    }

    fn hash(&self, rank: usize, index: usize) -> u64 {
        fastrand::Rng::with_seed(self.seed.rotate_left(44) ^ (rank as u64) << 24 ^ index as u64)
            .u64(..)
    }

    /// Floats span several binades, so that adding in another order gives other bits.
    fn input(&self, rank: usize, elements: Range<usize>) -> Vec<u8> {
        let indices = elements.clone().take(PERIOD).map(|index| index % PERIOD);
        let period = match self.values {
            Some(value) => {
                reference::encode(self.dtype, indices.map(|index| value(rank, index, self.seed)))
            }
            None if self.dtype.is_integer() => indices
                .flat_map(|index| {
                    self.hash(rank, index).to_le_bytes().into_iter().take(self.dtype.size())
                })
                .collect(),
            None => reference::encode(
                self.dtype,
                indices
                    .map(|index| self.hash(rank, index))
                    .map(|bits| bits as i64 as f64 / (1u64 << (59 + bits % 5)) as f64),
            ),
        };
        self.repeated(period, elements.len())
    }

    fn repeated(&self, period: Vec<u8>, count: usize) -> Vec<u8> {
        let mut bytes = period.repeat(count.div_ceil(PERIOD));
        bytes.truncate(count * self.dtype.size());
        bytes
    }

    fn expected(&self, rank: usize, hosts: &Topology) -> Vec<u8> {
        use CallKind::*;
        let size = hosts.size();
        let order =
            if self.kind == Scan { Order::up_to(hosts, rank) } else { Order::of_all(hosts) };
        let dealt = |from: usize| {
            let start = (0..rank).map(|to| self.block(from, to)).sum::<usize>();
            start..start + self.block(from, rank)
        };
        let reduced = |ranks: Range<usize>, elements: Range<usize>| {
            let period = elements.start..elements.end.min(elements.start + PERIOD);
            let inputs = Vec::from_iter(ranks.map(|rank| self.input(rank, period.clone())));
            let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
            self.repeated(
                reference::reduce_in(&order, self.dtype, self.op, &inputs),
                elements.len(),
            )
        };
        let each = |part: &dyn Fn(usize) -> Range<usize>| {
            Vec::from_iter((0..size).map(|from| self.input(from, part(from)))).concat()
        };
        match self.kind {
            Reduce | Gather if rank != self.root => Vec::new(),
            Allreduce | Reduce => reduced(0..size, 0..self.count),
            ReduceScatter | ReduceScatterv => reduced(0..size, dealt(0)),
            Broadcast => self.input(self.root, 0..self.count),
            Scatter => self.input(self.root, dealt(self.root)),
            Allgather | Allgatherv | Gather => each(&|from| 0..self.block(from, rank)),
            Alltoall | Alltoallv => each(&dealt),
            _ => reduced(0..rank + 1, 0..self.count),
        }
    }
}
