//! Records a collective's usual algorithm as the parameter of one kernel.

use std::ops::Range;

use bytemuck::Zeroable;
use symcoll_collectives::select::Plan;
use symcoll_collectives::{Call, Lengths};
use symcoll_core::OpKind;
use symcoll_core::executor::{Area, Executor, LINE};
use symcoll_device::Descriptors;
use symcoll_gpu::Recorder;
use symcoll_gpu::layout::{self, LANE, PACKET, Program, THREADS};

use super::GpuRunner;
use crate::device::runner::LaunchArguments;
use crate::{Cause, Collective, DType, Op, Result, Team};

/// Bytes that a block moves with one vector for each thread.
const SWEEP: usize = THREADS * 16;

impl GpuRunner {
    /// The program of call `number`, and how many blocks are to play it.
    pub(super) fn record(
        &self,
        &LaunchArguments { call, number, ref buffers, host, descriptors, stream }: &LaunchArguments,
    ) -> Result<(Program, usize)> {
        let (shape, rank, size) = (Shape::new(call, host)?, host.rank(), host.size());
        let plan = self.table.plan(&Call { bytes: shape.longest, ..call.clone() });
        let lanes = (shape.longest * shape.blocks).div_ceil(SWEEP).clamp(1, self.max_lanes);
        let direct_slice = shape.longest.div_ceil(lanes).max(1).next_multiple_of(LINE);
        let staged_slice = direct_slice.min(plan.single_chunk(call.collective.kind(), size));

        let op = call.collective.op().unwrap_or(Op::Sum);
        let mut program = Program {
            context: self.context(stream.is_borrowed()),
            own_lanes: self.lanes[rank],
            number,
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
        // The kernel moves offered buffers in whole vectors.
        let is_aligned =
            |descriptors: &Descriptors| descriptors.iter().all(|seen| seen[0] % 16 == 0);
        let descriptors = areas.and_then(|areas| descriptors(&areas)).filter(is_aligned);
        if descriptors.is_none() {
            recorder.clear();
        }
        shape.record(&mut recorder, Plan { direct: false, ..plan }, staged_slice)?;
        program.descriptors = descriptors.unwrap_or_default();
        Ok((program, lanes))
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
    fn new(call: &Call, host: &Team) -> Result<Self> {
        let (size, element) = (host.size(), call.dtype.size());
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
                Vec::from_iter(all_counts(call, host, send, receive)?.iter().map(|row| bytes(row))),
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
    host: &Team,
    send: &[usize],
    receive: &[usize],
) -> Result<Vec<Vec<usize>>> {
    let (size, dtype) = (host.size(), call.dtype);
    let all = host.exchange(call.signature, &[send, receive].concat())?;
    let rows = Vec::from_iter(all.chunks(2 * size).map(|row| row.split_at(size)));
    let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
    let pairs = pairs.map(|(from, to)| ((from, rows[from].0[to]), (to, rows[to].1[from])));
    if let Some(cause) = Cause::of_counts(dtype, pairs) {
        host.group.fail("alltoallv".into(), cause);
    }
    host.check().map(|()| rows.iter().map(|row| row.0.into()).collect())
}

#[cfg(test)]
mod tests {
    use symcoll_collectives::select::Table;
    use symcoll_core::Algorithm;

    use symcoll_device::MAX_RANKS;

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
            let [_, chunk, cell] =
                Table::with_sync_cost(0, PACKET, Some(Algorithm::TwoShot), size).thresholds();
            let (plan, mut recorder) = (
                Plan { direct: true, two_shot: true, in_output: false, chunk, cell },
                Recorder::new(&mut program, [0, 1 << 40], &blocks),
            );
            assert!(!shape.record(&mut recorder, plan, 1 << 20).unwrap().is_empty());
            let staged = Plan { direct: false, ..plan };
            assert!(
                shape
                    .record(&mut recorder, staged, plan.single_chunk(even.kind(), size))
                    .unwrap()
                    .is_empty()
            );
        }
    }
}
