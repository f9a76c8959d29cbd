//! One-sided calls on device arrays. Those that return a value wait for their stream.

use std::sync::Arc;

use bytemuck::cast_slice;
use pyo3::prelude::*;
use pyo3::types::PyInt;
use symcoll::device::{DeviceOperand, DeviceSlice, Number, Quantifier, Query, Stream, Update};
use symcoll::{Cmp, DType, Operand, Scalar, Signal};

use crate::device::{Devices, Site};
use crate::errors::{invalid, raise, waiting};
use crate::one_sided::comparison;
use crate::view::View;

/// An array of plain numbers on a device.
fn on_device(array: &Bound<PyAny>) -> PyResult<(DeviceSlice<'static>, Site)> {
    let view = View::anywhere(array)?;
    let site = view
        .site
        .filter(|_| view.kind.lanes == 1)
        .ok_or_else(|| invalid("every array must be on the device, and not complex"))?;
    Ok((site.slice(view.bytes, view.kind.element.dtype), site))
}

/// An int, or a tensor of one element that is read in stream order.
fn number(value: &Bound<PyAny>) -> PyResult<Number<'static>> {
    match value.is_instance_of::<PyInt>() {
        true => Ok((value.extract::<i128>()? as i64).into()),
        false => on_device(value).map(|(slice, _)| slice.into()),
    }
}

/// The team whose symmetric memory `array` is, and the current stream.
fn owner(array: &Bound<PyAny>) -> PyResult<(Arc<Devices>, Stream)> {
    let (slice, site) = on_device(array)?;
    let team = Devices::owning(slice)?;
    site.stream(&team).map(|stream| (team, stream)).map_err(raise)
}

/// An array and an offset.
type At<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

fn at((array, offset): &At) -> PyResult<symcoll::device::At<'static>> {
    Ok(on_device(array)?.0.at(number(offset)?))
}

/// A target, a source and a count. With no count, all of the local array moves.
type Data<'py> = (At<'py>, At<'py>, Option<Bound<'py, PyAny>>);

fn count(count: &Option<Bound<PyAny>>, (local, _): &At) -> PyResult<Number<'static>> {
    count.as_ref().map_or_else(|| Ok((on_device(local)?.0.count() as u64).into()), number)
}

/// A put, a signal or both. A signal comes with its value, and whether that is added.
#[pyfunction]
pub fn device_put(
    py: Python,
    data: Option<Data>,
    signal: Option<(At, Bound<PyAny>, bool)>,
    rank: usize,
) -> PyResult<()> {
    let remote = data.as_ref().map(|data| &data.0).or(signal.as_ref().map(|signal| &signal.0));
    let (team, stream) = owner(&remote.ok_or_else(|| invalid("there is nothing to put"))?.0)?;
    let data = data
        .map(|data| PyResult::Ok((at(&data.0)?, at(&data.1)?, count(&data.2, &data.1)?)))
        .transpose()?;
    let change = |value, adds| if adds { Signal::Add(value) } else { Signal::Set(value) };
    let signal = signal
        .map(|(slot, value, adds)| PyResult::Ok((at(&slot)?, change(number(&value)?, adds))))
        .transpose()?;
    let enqueued = py.detach(|| match (data, signal) {
        (Some(data), Some(signal)) => team.put_signal(data, signal, rank, &stream),
        (Some((target, source, count)), None) => team.put(target, source, count, rank, &stream),
        (None, signal) => signal
            .into_iter()
            .try_for_each(|(slot, signal)| team.signal_op(slot, signal, rank, &stream)),
    });
    enqueued.map_err(raise)
}

#[pyfunction]
pub fn device_get(py: Python, data: Data, rank: usize) -> PyResult<()> {
    let ((team, stream), target, source, count) =
        (owner(&data.1.0)?, at(&data.0)?, at(&data.1)?, count(&data.2, &data.0)?);
    py.detach(|| team.get(target, source, count, rank, &stream)).map_err(raise)
}

#[pyfunction]
pub fn device_wait_until(py: Python, slot: At, cmp: &str, value: Bound<PyAny>) -> PyResult<()> {
    let ((team, stream), slot, cmp, value) =
        (owner(&slot.0)?, at(&slot)?, comparison(cmp)?, number(&value)?);
    py.detach(|| team.wait_until(slot, cmp, value, None, &stream)).map_err(raise)
}

/// A symmetric array on a device, for calls that return a value.
pub struct Symmetric {
    slice: DeviceSlice<'static>,
    team: Arc<Devices>,
    stream: Stream,
}

impl Symmetric {
    pub fn new(array: &Bound<PyAny>) -> PyResult<Self> {
        let (team, stream) = owner(array)?;
        Ok(Self { slice: on_device(array)?.0, team, stream })
    }

    pub fn wait_until<T: Scalar>(
        &self,
        py: Python,
        index: usize,
        cmp: Cmp,
        value: T,
    ) -> PyResult<T> {
        let at = self.slice.at(index as u64);
        self.fetch(py, |seen| self.team.wait_until(at, cmp, value, Some(seen), &self.stream))
    }

    pub fn update<T: Scalar>(
        &self,
        py: Python,
        index: usize,
        update: Update<T>,
        rank: usize,
    ) -> PyResult<T> {
        let (at, update) = (self.slice.at(index as u64), update.map(Number::from));
        self.fetch(py, |earlier| self.team.atomic(at, update, Some(earlier), rank, &self.stream))
    }

    /// The positions found. For [`Quantifier::All`], `[0]` stands for true.
    pub fn query<T: Scalar>(
        &self,
        py: Python,
        (blocks, quantifier): (bool, Quantifier),
        (cmp, operand): (Cmp, Operand<T>),
        status: Option<&[bool]>,
    ) -> PyResult<Vec<usize>> {
        let Self { slice: elements, team, stream } = self;
        let values = if let Operand::Vector(values) = operand { values } else { &[] };
        let lists = [cast_slice::<T, u8>(values), cast_slice(status.unwrap_or_default())].concat();
        let (results, vector) = ((elements.count() + 2) * size_of::<u64>(), size_of_val(values));
        let ask = |scratch: DeviceSlice| {
            let (result, rest) = (
                scratch.slice(0..results)?.cast(DType::U64)?,
                scratch.slice(results..scratch.bytes())?,
            );
            team.upload(rest, &lists, stream)?;
            let operand = match operand {
                Operand::Scalar(value) => DeviceOperand::Scalar(value.into()),
                Operand::Vector(_) => DeviceOperand::Vector(rest.slice(0..vector)?.cast(T::DTYPE)?),
            };
            let status = status.map(|_| rest.slice(vector..lists.len())).transpose()?;
            let query = Query { elements: *elements, status, cmp, operand, quantifier, result };
            if blocks { team.wait(query, stream) } else { team.test(query, stream) }?;
            let found = team.download::<u64>(result, stream)?;
            let position =
                |&index: &u64| if quantifier == Quantifier::All { 0 } else { index as usize };
            Ok(found[1..][..found[0] as usize].iter().map(position).collect())
        };
        waiting(py, || team.with_scratch(results + lists.len(), ask))
    }

    fn fetch<T: Scalar>(
        &self,
        py: Python,
        call: impl FnOnce(DeviceSlice) -> symcoll::Result<()> + Send,
    ) -> PyResult<T> {
        let fetch = |scratch: DeviceSlice| {
            let result = scratch.cast(T::DTYPE)?;
            call(result).and_then(|()| Ok(self.team.download(result, &self.stream)?[0]))
        };
        waiting(py, || self.team.with_scratch(size_of::<T>(), fetch))
    }
}
