//! The suite's calls on a device. `TEST_BACKEND` names its backend.

use std::ops::Range;
use std::sync::atomic::Ordering;

use symcoll::device::{self, DeviceArray, DeviceOperand, DeviceSlice, DeviceTeam, Number, Stream};
use symcoll::{
    Atomic, Bitwise, Cmp, Collective, DType, Element, Operand, Result, Scalar, Scope, Signal, Team,
};
use symcoll_core::Update;

use crate::lower::{Lower, Quantifier, Query};
use crate::support::backend::Backend;
use crate::support::job::{Launch, variable};

const SCRATCH: usize = 1 << 20;

pub struct OnDevice<'a> {
    pub world: &'a Team,
    pub team: DeviceTeam,
    pub stream: Stream,
    scratch: DeviceArray,
}

/// Ranks are threads, each with a stream.
#[cfg(all(feature = "hip", feature = "cuda"))]
pub fn on_streams(launch: Launch, case: fn(&OnDevice) -> Result<()>) {
    crate::on_threads(launch.set("CUDA_DEVICE_MAX_CONNECTIONS", 32), |world| run(world, case));
}

/// Processes that share a GPU take turns of milliseconds on it, so only small teams are tried.
#[cfg(all(feature = "hip", feature = "cuda"))]
pub fn on_processes(launch: Launch, case: fn(&OnDevice) -> Result<()>) {
    if (2..=4).contains(&launch.size) {
        let size = if launch.size == 4 { 2 } else { launch.size };
        let scale = variable::<f64>("TEST_SCALE").unwrap_or(0.05) / 20.0;
        crate::on_processes(
            Launch { size, ranks: (0..size).collect(), ..launch }.set("TEST_SCALE", scale),
            |world| run(world, case),
        );
    }
}

/// Each call on an NPU is many runtime calls, so the repeats are fewer.
#[cfg(feature = "acl")]
pub fn on_npus(launch: Launch) -> Launch {
    launch
        .set("TEST_BACKEND", "acl")
        .set("TEST_SCALE", variable::<f64>("TEST_SCALE").unwrap_or(0.05) / 25.0)
}

pub fn run(world: &Team, case: fn(&OnDevice) -> Result<()>) -> Result<()> {
    let device = OnDevice::new(world)?;
    case(&device)?;
    // Freeing memory waits for the device, so it must not overlap a peer's last call.
    device.team.synchronize(&device.stream).and_then(|()| world.barrier())?;
    device.team.close(&device.stream)?;
    world.barrier()
}

impl<'a> OnDevice<'a> {
    pub fn new(world: &'a Team) -> Result<Self> {
        let backend: device::Backend = variable("TEST_BACKEND").expect("TEST_BACKEND names none");
        let team = DeviceTeam::new(world, backend, world.rank() % backend.devices()?)?;
        Ok(Self {
            world,
            stream: team.stream()?,
            scratch: team.private(DType::U8, 4 * SCRATCH)?,
            team,
        })
    }

    /// `values` in one of four places in device memory.
    pub fn stage<T: Element>(&self, place: usize, values: &[T]) -> Result<DeviceSlice<'_>> {
        let slice = self
            .scratch
            .slice(place * SCRATCH..place * SCRATCH + size_of_val(values))?
            .cast(T::DTYPE)?;
        self.team.upload(slice, values, &self.stream).map(|()| slice)
    }

    pub fn read<T: Element>(&self, slice: DeviceSlice) -> Result<Vec<T>> {
        self.team.download(slice, &self.stream)
    }

    fn apply<T: Atomic>(
        &self,
        (window, index, rank): (&DeviceArray, usize, usize),
        update: Update<T>,
    ) -> Result<T> {
        let earlier = self.stage(0, &[T::zeroed()])?;
        self.team.atomic(
            window.all().at(index as u64),
            update.map(Number::from),
            Some(earlier),
            rank,
            &self.stream,
        )?;
        Ok(self.read(earlier)?[0])
    }
}

fn number<S: Scalar>(signal: Signal<S>) -> Signal<Number<'static>> {
    match signal {
        Signal::Set(value) => Signal::Set(value.into()),
        Signal::Add(value) => Signal::Add(value.into()),
    }
}

impl Backend for OnDevice<'_> {
    type Memory = DeviceArray;

    fn team(&self) -> &Team {
        self.world
    }

    fn allocate(&self, bytes: usize, symmetric: bool) -> Result<DeviceArray> {
        if symmetric {
            self.team.symmetric(DType::U8, bytes)
        } else {
            self.team.private(DType::U8, bytes)
        }
    }

    fn upload(&self, memory: &mut DeviceArray, offset: usize, bytes: &[u8]) {
        self.team
            .upload(memory.slice(offset..offset + bytes.len()).unwrap(), bytes, &self.stream)
            .unwrap();
    }

    fn download(&self, memory: &DeviceArray, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.read(memory.slice(bytes)?)
    }

    fn collective(
        &self,
        collective: Collective,
        dtype: DType,
        (input, read): (&mut DeviceArray, Range<usize>),
        output: Option<(&mut DeviceArray, Range<usize>)>,
    ) -> Result<()> {
        let output =
            output.map(|(output, written)| output.slice(written)?.cast(dtype)).transpose()?;
        self.team.collective(collective, input.slice(read)?.cast(dtype)?, output, &self.stream)
    }
}

impl Lower for OnDevice<'_> {
    type Window<T: Element> = DeviceArray;

    fn window<T: Element>(&self, count: usize) -> Result<DeviceArray> {
        self.team.symmetric(T::DTYPE, count)
    }

    fn barrier(&self) -> Result<()> {
        self.team.barrier(&self.stream).and_then(|()| self.team.synchronize(&self.stream))
    }

    fn put<T: Element>(
        &self,
        window: &DeviceArray,
        offset: usize,
        source: &[T],
        rank: usize,
    ) -> Result<()> {
        self.team.put(
            window.all().at(offset as u64),
            self.stage(0, source)?.at(0),
            source.len() as u64,
            rank,
            &self.stream,
        )
    }

    fn get<T: Element>(
        &self,
        window: &DeviceArray,
        elements: Range<usize>,
        rank: usize,
    ) -> Result<Vec<T>> {
        let target = self.stage(0, &vec![T::zeroed(); elements.len()])?;
        self.team.get(
            target.at(0),
            window.all().at(elements.start as u64),
            elements.len() as u64,
            rank,
            &self.stream,
        )?;
        self.read(target)
    }

    fn put_signal<T: Element, S: Bitwise>(
        &self,
        (window, offset, source): (&DeviceArray, usize, &[T]),
        (signals, index, signal): (&DeviceArray, usize, Signal<S>),
        rank: usize,
    ) -> Result<()> {
        let data =
            (window.all().at(offset as u64), self.stage(0, source)?.at(0), source.len() as u64);
        self.team.put_signal(
            data,
            (signals.all().at(index as u64), number(signal)),
            rank,
            &self.stream,
        )
    }

    fn signal_op<S: Bitwise>(
        &self,
        (signals, index, signal): (&DeviceArray, usize, Signal<S>),
        rank: usize,
    ) -> Result<()> {
        self.team.signal_op(signals.all().at(index as u64), number(signal), rank, &self.stream)
    }

    fn wait_until<T: Scalar>(
        &self,
        window: &DeviceArray,
        index: usize,
        cmp: Cmp,
        value: T,
    ) -> Result<T> {
        let seen = self.stage(0, &[T::zeroed()])?;
        self.team.wait_until(
            window.all().at(index as u64),
            cmp,
            value,
            Some(seen),
            &self.stream,
        )?;
        Ok(self.read(seen)?[0])
    }

    fn query<T: Scalar>(&self, window: &DeviceArray, query: Query<T>) -> Result<Vec<usize>> {
        let result = self.stage(0, &vec![0u64; 2 + query.elements.len()])?;
        let on_device = device::Query {
            elements: window.slice(query.elements)?,
            status: query
                .status
                .map(|status| self.stage::<u8>(1, bytemuck::cast_slice(status)))
                .transpose()?,
            cmp: query.cmp,
            operand: match query.operand {
                Operand::Scalar(value) => DeviceOperand::Scalar(value.into()),
                Operand::Vector(values) => DeviceOperand::Vector(self.stage(2, values)?),
            },
            quantifier: match query.quantifier {
                Quantifier::All => device::Quantifier::All,
                Quantifier::Any => device::Quantifier::Any,
                Quantifier::Some => device::Quantifier::Some,
            },
            result,
        };
        if query.blocks {
            self.team.wait(on_device, &self.stream)
        } else {
            self.team.test(on_device, &self.stream)
        }?;
        let result = self.read::<u64>(result)?;
        Ok(result[1..][..result[0] as usize].iter().map(|&index| index as usize).collect())
    }

    fn update<T: Atomic>(
        &self,
        at: (&DeviceArray, usize, usize),
        update: Update<T>,
        _: (Ordering, Scope),
    ) -> Result<T> {
        self.apply(at, update)
    }

    fn update_bits<T: Bitwise>(
        &self,
        at: (&DeviceArray, usize, usize),
        update: Update<T>,
    ) -> Result<T> {
        self.apply(at, update)
    }
}
