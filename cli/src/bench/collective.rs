//! Times and verifies the collectives.

use std::ops::{DerefMut, Range};

use symcoll::{Buffers, Collective, Error, Op, Result, Team};

use super::arguments::{Memory, Operation};
use super::pattern::{Pattern, Toucher};
use super::report::Measurement;
use super::timing::{self, Workload};
use super::{Arguments, Case};

const PAGE: usize = 4096;

/// An input and an output, each large enough for every case.
pub struct Workspace([Box<dyn DerefMut<Target = [u8]>>; 2]);

impl Workspace {
    pub fn new(world: &Team, memory: Memory, bytes: usize) -> Result<Self> {
        let allocate = || -> Result<Box<dyn DerefMut<Target = [u8]>>> {
            Ok(match memory {
                Memory::Symmetric => Box::new(world.buffer::<u8>(bytes)?),
                Memory::Private => Box::new(private(bytes + PAGE)?),
            })
        };
        Ok(Self([allocate()?, allocate()?]))
    }

    /// Measures the out-of-place form of `case`, and then the in-place one if it has one.
    pub fn measure(
        &mut self,
        world: &Team,
        arguments: &Arguments,
        case: Case,
    ) -> Result<Vec<Measurement>> {
        let has_one_form = matches!(case.operation, Operation::Broadcast | Operation::Sendrecv);
        let forms = if has_one_form { &[false][..] } else { &[false, true] };
        let measure = |&in_place: &bool| {
            let [input, output] = self.0.each_mut().map(|buffer| {
                let gap = buffer.as_ptr().align_offset(PAGE);
                &mut buffer[gap..]
            });
            let is_broadcast = case.operation == Operation::Broadcast;
            let mut trial =
                Trial::new(world, case, input, (!in_place && !is_broadcast).then_some(output));
            let time_us = timing::measure(world, arguments, arguments.mode, &mut trial)?;
            let wrong = timing::verify(world, arguments, |turn| trial.count_wrong(turn + 1))?;
            Ok(Measurement { in_place, bytes: trial.whole, time_us, wrong })
        };
        forms.iter().map(measure).collect()
    }
}

pub fn private(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes)
        .map_err(|()| Error::Exhausted(format!("cannot allocate {bytes} bytes")))
}

/// One form of one case, on one rank.
struct Trial<'a> {
    world: &'a Team,
    case: Case,
    input: &'a mut [u8],
    /// `None` in place.
    output: Option<&'a mut [u8]>,
    /// Bytes in the larger buffer, and in one rank's block of it.
    whole: usize,
    block: usize,
    /// For alltoallv, the elements that go to and come from each rank.
    counts: Vec<usize>,
    /// The call with each root, worked out ahead so that only the call itself is timed.
    shapes: Vec<Shape>,
    root: usize,
    toucher: Toucher,
}

/// The bytes that a call reads and writes, and their extent in place.
#[derive(Clone)]
struct Shape {
    input: Range<usize>,
    output: Range<usize>,
    both: usize,
}

impl<'a> Trial<'a> {
    fn new(world: &'a Team, case: Case, input: &'a mut [u8], output: Option<&'a mut [u8]>) -> Self {
        use Operation::*;
        let (rank, size, element) = (world.rank(), world.size(), case.dtype.size());
        let is_split = matches!(
            case.operation,
            Alltoall | Alltoallv | Allgather | ReduceScatter | Gather | Scatter
        );
        let blocks = if is_split { size } else { 1 };
        let block = case.bytes / element / blocks * element;
        let whole = block * blocks;
        let counts =
            Vec::from_iter((0..size).map(|peer| uneven(block / element, size, rank, peer)));

        let own = if output.is_none() { rank * block..(rank + 1) * block } else { 0..block };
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
        let shapes = (0..size).map(shape).collect();
        let toucher = Toucher::new(case.dtype, rank);
        Self { world, case, input, output, whole, block, counts, shapes, root: 0, toucher }
    }

    fn result(&self) -> &[u8] {
        &self.output.as_deref().unwrap_or(self.input)[self.shapes[self.root].output.clone()]
    }

    fn count_wrong(&mut self, turn: usize) -> Result<usize> {
        use Operation::*;
        let Case { operation, dtype, op, .. } = self.case;
        self.begin(turn);
        let (rank, size, root) = (self.world.rank(), self.world.size(), self.root);
        self.input[..self.whole].fill(0);
        self.output.iter_mut().for_each(|output| output[..self.whole].fill(0));
        Pattern::input(dtype, rank).write(&mut self.input[self.shapes[root].input.clone()]);
        self.call()?;

        let wrong = |bytes: &[u8], ranks, offset| {
            Pattern::result(dtype, op, ranks).count_wrong(bytes, offset)
        };
        let (mut result, block) = (self.result(), self.block);
        let pair = |from, to| match operation {
            Alltoallv => uneven(block / dtype.size(), size, from, to) * dtype.size(),
            _ => block,
        };
        let previous = (rank + size - 1) % size;
        Ok(match operation {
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
        })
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

impl Workload for Trial<'_> {
    fn begin(&mut self, turn: usize) {
        self.root = self.case.root.unwrap_or(turn % self.shapes.len());
    }

    fn produce(&mut self, turn: usize) {
        let input = self.shapes[self.root].input.clone();
        self.toucher.write(&mut self.input[input], turn);
    }

    #[inline]
    fn call(&mut self) -> Result<()> {
        let (root, op, counts) = (self.root, self.case.op.unwrap_or(Op::Sum), &self.counts[..]);
        let shape = &self.shapes[root];
        let buffers = match &mut self.output {
            Some(output) => {
                Buffers::Apart(&self.input[shape.input.clone()], &mut output[shape.output.clone()])
            }
            None => Buffers::InPlace(&mut self.input[..shape.both]),
        };
        let collective = match self.case.operation {
            Operation::Allreduce => Collective::Allreduce(op),
            Operation::Broadcast => Collective::Broadcast { root },
            Operation::Alltoall => Collective::Alltoall,
            Operation::Alltoallv => Collective::Alltoallv { send: counts, receive: counts },
            Operation::Allgather => Collective::Allgather,
            Operation::ReduceScatter => Collective::ReduceScatter(op),
            Operation::Reduce => Collective::Reduce { op, root },
            Operation::Gather => Collective::Gather { root },
            Operation::Scatter => Collective::Scatter { root },
            Operation::Scan => Collective::Scan(op),
            _ => return shift(self.world, buffers),
        };
        self.world.collective(collective, self.case.dtype, buffers)
    }

    fn consume(&mut self) {
        self.toucher.read(self.result());
    }
}

/// Sends to the next rank, and receives from the one before.
fn shift(world: &Team, buffers: Buffers) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let Buffers::Apart(input, output) = buffers else {
        return Err(Error::Invalid("sendrecv has no in-place form".into()));
    };
    world.sendrecv(input, (rank + 1) % size, output, (rank + size - 1) % size, 0).map(drop)
}
