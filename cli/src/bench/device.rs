//! Times and verifies the collectives, and one put_signal hop, on a device.

use std::time::Instant;

use symcoll::device::{Backend, DeviceArray, DeviceSlice, DeviceTeam, Graph, Stream};
use symcoll::{Cmp, DType, Error, Result, Signal, Team};

use super::arguments::{Memory, Mode, Operation};
use super::geometry::Geometry;
use super::report::Measurement;
use super::{Arguments, Case, timing};

pub struct Workspace {
    team: DeviceTeam,
    stream: Stream,
    /// An input and an output, each large enough for every case.
    buffers: [DeviceArray; 2],
    arrived: DeviceArray,
}

/// Whether a device has `operation`.
pub fn supports(operation: Operation) -> bool {
    use Operation::*;
    !matches!(operation, Sendrecv | Put | Get | FetchAdd)
}

impl Workspace {
    pub fn new(world: &Team, backend: Backend, memory: Memory, bytes: usize) -> Result<Self> {
        let team = DeviceTeam::new(world, backend, world.rank() % backend.devices()?)?;
        let allocate = || match memory {
            Memory::Symmetric => team.symmetric(DType::U8, bytes),
            Memory::Private => team.private(DType::U8, bytes),
        };
        let (buffers, arrived) = ([allocate()?, allocate()?], team.symmetric(DType::U64, 1)?);
        Ok(Self { stream: team.stream()?, buffers, arrived, team })
    }

    pub fn measure(
        &self,
        world: &Team,
        arguments: &Arguments,
        mode: Mode,
        case: Case,
    ) -> Result<Vec<Measurement>> {
        let is_primitive = matches!(case.operation, Operation::PutSignal | Operation::Barrier);
        let measure = |&in_place: &bool| {
            // A put_signal moves what a sendrecv would.
            let moved = Case {
                operation: if is_primitive { Operation::Sendrecv } else { case.operation },
                ..case
            };
            let mut geometry = Geometry::new(moved, in_place, world);
            let mut graphs = Vec::new();
            let sample =
                |calls| self.sample(world, mode, (case, &mut geometry), calls, &mut graphs);
            let time_us = timing::summarise(world, arguments, sample)?;
            let wrong = timing::verify(world, arguments, |turn| {
                self.count_wrong(world, case, &mut geometry, turn + 1)
            })?;
            Ok(Measurement { in_place, bytes: geometry.whole, time_us, wrong })
        };
        (if is_primitive { &[false] } else { Geometry::forms(case) }).iter().map(measure).collect()
    }

    /// The mean of `calls` calls, from the first launch to the end of the last.
    fn sample(
        &self,
        world: &Team,
        mode: Mode,
        (case, geometry): (Case, &mut Geometry),
        calls: usize,
        graphs: &mut Vec<(usize, Graph)>,
    ) -> Result<f64> {
        let mut enqueue = || (0..calls).try_for_each(|turn| self.call(case, geometry, turn));
        if mode == Mode::Graph && graphs.last().is_none_or(|graph| graph.0 != calls) {
            graphs.push((calls, self.stream.capture(&mut enqueue)?));
        }
        self.team.synchronize(&self.stream).and_then(|()| world.barrier())?;
        let started = Instant::now();
        // SAFETY: the workspace holds the team and the arrays, and has only this stream.
        #[allow(unsafe_code)]
        graphs.last().map_or_else(enqueue, |graph| unsafe { graph.1.launch(&self.stream) })?;
        self.team.synchronize(&self.stream)?;
        let elapsed = started.elapsed();
        world.barrier().map(|()| elapsed.as_secs_f64() * 1e6 / calls.max(1) as f64)
    }

    fn call(&self, case: Case, geometry: &mut Geometry, turn: usize) -> Result<()> {
        geometry.begin(turn);
        let (Self { team, stream, .. }, shape) = (self, geometry.shape());
        let part = |buffer: usize, bytes| self.buffers[buffer].slice(bytes)?.cast(case.dtype);
        let (input, output) = match geometry.is_one_buffer {
            true => (part(0, 0..shape.both)?, None),
            false => (part(0, shape.input.clone())?, Some(part(1, shape.output.clone())?)),
        };
        match (geometry.collective(), output) {
            (Some(collective), _) => team.collective(collective, input, output, stream),
            (None, Some(output)) if case.operation == Operation::PutSignal => {
                self.pass_on(input, output)
            }
            _ => team.barrier(stream),
        }
    }

    /// Puts to the next rank, and waits for the one before.
    fn pass_on(&self, input: DeviceSlice, output: DeviceSlice) -> Result<()> {
        let (Self { team, stream, .. }, arrived) = (self, self.arrived.all().at(0));
        let data = (output.at(0), input.at(0), input.count() as u64);
        team.put_signal(
            data,
            (arrived, Signal::Add(1.into())),
            (team.rank() + 1) % team.size(),
            stream,
        )?;
        team.wait_until(arrived, Cmp::Gt, 0, None, stream)?;
        team.signal_op(arrived, Signal::Add((-1).into()), team.rank(), stream)
    }

    fn count_wrong(
        &self,
        world: &Team,
        case: Case,
        geometry: &mut Geometry,
        turn: usize,
    ) -> Result<usize> {
        let mut bytes = bytemuck::try_zeroed_vec(geometry.whole)
            .map_err(|()| Error::Exhausted("no memory to verify in".into()))?;
        self.team.upload(self.buffers[1].all(), &bytes, &self.stream)?;
        geometry.begin(turn);
        geometry.write_input(&mut bytes);
        self.team.upload(self.buffers[0].all(), &bytes, &self.stream)?;
        world.barrier().and_then(|()| self.call(case, geometry, turn))?;
        let result = self.buffers[usize::from(!geometry.is_one_buffer)].slice(0..geometry.whole)?;
        Ok(geometry.count_wrong(&self.team.download(result, &self.stream)?))
    }
}
