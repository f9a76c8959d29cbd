//! Collectives on a stream: the usual algorithms, recorded and launched as one kernel.

use std::ops::Range;

use bytemuck::Zeroable;
use symcoll_collectives::select::Plan;
use symcoll_collectives::{Call, Lengths};
use symcoll_core::steps::{Area, LINE, Steps};
use symcoll_core::{CallKind, OpKind, Signature};
use symcoll_gpu::Recorder;
use symcoll_gpu::layout::{self, LANE, MAX_RANKS, PACKET, Program, THREADS};

use super::launch::Launch;
use super::team::Order;
use super::{DeviceSlice, DeviceTeam, Stream};
use crate::helper::lock;
use crate::{Cause, Collective, DType, Error, Op, Result};

/// Bytes that a block moves with one vector for each thread.
const SWEEP: usize = THREADS * 16;

impl DeviceTeam {
    /// Puts any collective on `stream`. With no `output` it is in place.
    ///
    /// Buffers and results are as for the [`Team`](crate::Team) method of the same name, in symmetric
    /// or ordinary device memory. The call can be captured in a graph and replayed. Only alltoallv
    /// waits on the host, to learn its peers' counts.
    pub fn collective(
        &self,
        collective: Collective,
        input: DeviceSlice,
        output: Option<DeviceSlice>,
        stream: &Stream,
    ) -> Result<()> {
        let (read, written) = (input.addresses(), output.map_or(0..0, DeviceSlice::addresses));
        let checked = match output {
            Some(output) if output.dtype() != input.dtype() => Err(Error::Invalid(format!(
                "the input holds {}, and the output {}",
                input.dtype(),
                output.dtype()
            ))),
            _ if read.start.max(written.start) < read.end.min(written.end) => {
                Err(Error::Invalid("the input and the output overlap".into()))
            }
            Some(output) => Ok(Lengths::Apart(input.bytes(), output.bytes())),
            None => Ok(Lengths::InPlace(input.bytes())),
        };
        let call = checked.and_then(|lengths| {
            Call::new(collective, input.dtype(), lengths, self.rank(), self.size())
        });
        let call = call.map_err(|error| self.refuse(error, stream))?;
        let part = |whole: DeviceSlice<'_>, bytes: &Range<usize>| -> Result<Range<u64>> {
            Ok(whole.cast(DType::U8)?.slice(bytes.clone())?.addresses())
        };
        let buffers = [
            part(input, &call.extents.input)?,
            part(output.unwrap_or(input), &call.extents.output)?,
        ];
        self.enqueue(&call, buffers, stream)
    }

    /// Reduces every rank's `input` into every rank's `output`.
    pub fn allreduce(
        &self,
        input: DeviceSlice,
        output: DeviceSlice,
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        self.collective(Collective::Allreduce(op), input, Some(output), stream)
    }

    /// [`Self::allreduce`], with the result replacing the input.
    pub fn allreduce_in_place(&self, buffer: DeviceSlice, op: Op, stream: &Stream) -> Result<()> {
        self.collective(Collective::Allreduce(op), buffer, None, stream)
    }

    /// Holds `stream` until every member's has got this far. What they put before is then visible.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.meet(CallKind::Barrier, stream)
    }

    /// As [`Team::refuse`](crate::Team::refuse).
    pub fn refuse(&self, error: Error, stream: &Stream) -> Error {
        self.meet(CallKind::Refused, stream).err().unwrap_or(error)
    }

    fn meet(&self, kind: CallKind, stream: &Stream) -> Result<()> {
        let mut call = Call::new(
            Collective::Barrier,
            DType::U8,
            Lengths::InPlace(0),
            self.rank(),
            self.size(),
        )?;
        call.signature = Signature::new(kind);
        self.enqueue(&call, [0..0, 0..0], stream)
    }

    fn enqueue(&self, call: &Call, buffers: [Range<u64>; 2], stream: &Stream) -> Result<()> {
        self.check()?;
        let order = &mut *lock(&self.order);
        let shape = Shape::new(call, order)?;
        let plan = self.table.plan(&Call { bytes: shape.longest, ..call.clone() });
        let lanes = (shape.longest * shape.blocks).div_ceil(SWEEP).clamp(1, self.max_lanes);
        let direct_slice = shape.longest.div_ceil(lanes).max(1).next_multiple_of(LINE);
        let staged_slice = direct_slice.min(plan.single_tile(call.collective.kind(), self.size()));

        order.calls += 1;
        let op = call.collective.op().unwrap_or(Op::Sum);
        let mut program = Program {
            context: self.context(),
            own_lanes: self.lanes[self.rank()],
            number: order.calls,
            lane_bytes: LANE as u32,
            packet_bytes: PACKET as u32,
            op: OpKind::from(op) as u64,
            factor: match call.dtype {
                DType::F64 => op.factor().to_bits(),
                dtype if dtype.is_integer() => op.factor() as i64 as u64,
                _ => (op.factor() as f32).to_bits().into(),
            },
            direct_slice: direct_slice as u64,
            staged_slice: staged_slice as u64,
            staged_slices: shape.longest.div_ceil(staged_slice) as u64,
            lanes: self.lanes,
            signature: layout::split_signature(call.signature.0),
            ..Zeroable::zeroed()
        };
        let blocks = |owner, area: Area, index| shape.block(owner, area as usize, index);
        let mut recorder =
            Recorder::new(&mut program, buffers.each_ref().map(|buffer| buffer.start), &blocks);
        let areas =
            plan.direct.then(|| shape.record(&mut recorder, plan, direct_slice)).transpose()?;
        let offers = areas.and_then(|areas| self.offers(&areas, &buffers));
        if offers.is_none() {
            recorder.clear();
        }
        shape.record(&mut recorder, Plan { direct: false, ..plan }, staged_slice)?;
        program.offers = offers.unwrap_or_default();

        // A lane can be in one call at a time.
        order
            .last_stream
            .replace(stream.clone())
            .map_or(Ok(()), |earlier| stream.follow(&earlier))?;
        self.launch(Launch::Collective(&program, call.dtype, lanes), stream)
    }

    /// Where each rank has the offered `areas` mapped, if they are symmetric and aligned for vectors.
    fn offers(&self, areas: &[Area], buffers: &[Range<u64>; 2]) -> Option<[[u64; MAX_RANKS]; 2]> {
        // This is no address, but is not "no offer" either.
        let mut offers = [[1; MAX_RANKS]; 2];
        for area in
            areas.iter().map(|&area| area as usize).filter(|&area| !buffers[area].is_empty())
        {
            offers[area] = self
                .heap()
                .seen_at(self.rank(), buffers[area].clone())
                .filter(|seen| seen[0] % 16 == 0)?;
        }
        Some(offers)
    }
}

/// Where the blocks of a call lie, on every rank.
struct Shape {
    /// The same call with even blocks, and an operator that suits bytes.
    even: Collective<'static>,
    /// Whether the input, and the output, has a block for each rank.
    is_dealt: [bool; 2],
    /// Bytes from each rank to each rank. Empty if they are all `longest`.
    uneven: Vec<Vec<usize>>,
    longest: usize,
    /// Blocks that a rank has work for.
    blocks: usize,
}

impl Shape {
    fn new(call: &Call, order: &Order) -> Result<Self> {
        let (size, element) = (order.host.size(), call.dtype.size());
        let bytes = |counts: &[usize]| Vec::from_iter(counts.iter().map(|count| count * element));
        let (even, is_dealt, uneven) = match call.collective {
            Collective::Barrier => (Collective::Barrier, [false; 2], Vec::new()),
            Collective::Allreduce(_) => (Collective::Allreduce(Op::Sum), [false; 2], Vec::new()),
            Collective::Reduce { root, .. } => {
                (Collective::Reduce { op: Op::Sum, root }, [false; 2], Vec::new())
            }
            Collective::Scan(_) => (Collective::Scan(Op::Sum), [false; 2], Vec::new()),
            Collective::Broadcast { root } => {
                (Collective::Broadcast { root }, [false; 2], Vec::new())
            }
            Collective::Gather { root } => (Collective::Gather { root }, [false, true], Vec::new()),
            Collective::Scatter { root } => {
                (Collective::Scatter { root }, [true, false], Vec::new())
            }
            Collective::Allgather => (Collective::Allgather, [false, true], Vec::new()),
            Collective::Allgatherv(counts) => (
                Collective::Allgather,
                [false, true],
                bytes(counts).into_iter().map(|own| vec![own; size]).collect(),
            ),
            Collective::ReduceScatter(_) => {
                (Collective::ReduceScatter(Op::Sum), [true, false], Vec::new())
            }
            Collective::ReduceScatterv(_, counts) => {
                (Collective::ReduceScatter(Op::Sum), [true, false], vec![bytes(counts); size])
            }
            Collective::Alltoall => (Collective::Alltoall, [true; 2], Vec::new()),
            Collective::Alltoallv { send, receive } => (
                Collective::Alltoall,
                [true; 2],
                Vec::from_iter(
                    all_counts(call, order, send, receive)?.iter().map(|row| bytes(row)),
                ),
            ),
        };
        let longest = uneven.iter().flatten().copied().max().unwrap_or(call.bytes);
        Ok(Self {
            even,
            is_dealt,
            uneven,
            longest,
            blocks: if is_dealt == [false; 2] { 1 } else { size },
        })
    }

    /// Records the call for blocks of `slice` bytes, and returns the areas that it offers.
    fn record(&self, recorder: &mut Recorder, plan: Plan, slice: usize) -> Result<Vec<Area>> {
        let (rank, size) = (recorder.rank(), recorder.size());
        let [input, output] = self.is_dealt.map(|is_dealt| slice * if is_dealt { size } else { 1 });
        let call = Call::new(self.even, DType::U8, Lengths::Apart(input, output), rank, size)?;
        Ok(recorder.record(slice, |recorder| {
            // Only a wait can fail, and recording does not wait.
            let _ = symcoll_collectives::run(recorder, &call, plan);
        }))
    }

    /// Block `index` of the input (0) or output (1) of `owner`.
    fn block(&self, owner: usize, buffer: usize, index: usize) -> Range<usize> {
        if self.uneven.is_empty() {
            return index * self.longest..(index + 1) * self.longest;
        }
        let length = |other: usize| {
            if buffer == 0 { self.uneven[owner][other] } else { self.uneven[other][owner] }
        };
        let start = (0..index).map(length).sum();
        start..start + length(index)
    }
}

/// What every rank sends to each in an alltoallv, after checking it against what each expects.
fn all_counts(
    call: &Call,
    Order { host, .. }: &Order,
    send: &[usize],
    receive: &[usize],
) -> Result<Vec<Vec<usize>>> {
    let (size, dtype) = (host.size(), call.dtype);
    let all = host.exchange(call.signature, &[send, receive].concat())?;
    let rows = Vec::from_iter(all.chunks(2 * size).map(|row| row.split_at(size)));
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (count, room) = (rows[from].0[to], rows[to].1[from]);
        if count != room {
            host.group
                .fail("alltoallv".into(), Cause::uneven_pair(dtype, (from, count), (to, room)));
        }
    }
    host.check().map(|()| rows.iter().map(|row| row.0.into()).collect())
}

#[cfg(test)]
mod tests {
    use symcoll_collectives::select::Table;
    use symcoll_core::Algorithm;

    use super::*;

    #[test]
    fn every_call_of_the_largest_team_fits_in_a_program() {
        use Collective::*;
        let (op, root, size) = (Op::Sum, 0, MAX_RANKS);
        let calls = [
            (Allreduce(op), [false; 2]),
            (Reduce { op, root }, [false; 2]),
            (Scan(op), [false; 2]),
            (Broadcast { root }, [false; 2]),
            (Allgather, [false, true]),
            (Gather { root }, [false, true]),
            (ReduceScatter(op), [true, false]),
            (Scatter { root }, [true, false]),
            (Alltoall, [true; 2]),
        ];
        for ((even, is_dealt), rank) in
            calls.into_iter().flat_map(|call| [(call, 0), (call, size - 1)])
        {
            let shape = Shape { even, is_dealt, uneven: Vec::new(), longest: 1 << 30, blocks: 1 };
            let (mut program, blocks) = (Program::zeroed(), |owner, area: Area, index| {
                shape.block(owner, area as usize, index)
            });
            (program.context.rank, program.context.size) = (rank as i32, size as i32);
            let [_, tile, piece] =
                Table::with_meeting(0, Some(Algorithm::TwoShot), size).thresholds();
            let (plan, mut recorder) = (
                Plan { direct: true, two_shot: true, tile, piece },
                Recorder::new(&mut program, [0, 1 << 40], &blocks),
            );
            assert!(!shape.record(&mut recorder, plan, 1 << 20).unwrap().is_empty());
            let staged = Plan { direct: false, ..plan };
            assert!(
                shape
                    .record(&mut recorder, staged, plan.single_tile(even.kind(), size))
                    .unwrap()
                    .is_empty()
            );
        }
    }
}
