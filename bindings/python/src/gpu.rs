//! Arrays on a GPU: their streams, their symmetric memory, and the operators of `symcoll.ops`.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use symcoll::device::{Backend, DeviceArray, DeviceSlice, DeviceTeam, Number, Stream};
use symcoll::{DType, Error, Signal};

use crate::dlpack;
use crate::errors::{invalid, raise};
use crate::one_sided::comparison;
use crate::view::{Bytes, View};

/// Every team of GPUs, so that an operator can find the one whose memory it is given.
static TEAMS: Mutex<Vec<Weak<DeviceTeam>>> = Mutex::new(Vec::new());

/// Where an array is, and the stream that its library is working on.
#[derive(Clone, Copy, PartialEq)]
pub struct OnGpu {
    device: [i32; 2],
    backend: Backend,
    stream: usize,
}

impl OnGpu {
    /// `device` is a DLPack type and an ordinal.
    pub fn new(device: [i32; 2], stream: usize) -> PyResult<Self> {
        let backend = match device[0] {
            dlpack::CUDA => Backend::Cuda,
            dlpack::ROCM => Backend::Hip,
            other => {
                return Err(invalid(format!(
                    "the array is on DLPack device type {other}, not on the CPU or a GPU"
                )));
            }
        };
        Ok(Self { device, backend, stream })
    }

    /// Gives the members of `host` this GPU each. This is a collective call.
    pub fn join(self, host: &symcoll::Team) -> symcoll::Result<Arc<DeviceTeam>> {
        let team = Arc::new(DeviceTeam::new(host, self.backend, self.device[1] as usize)?);
        TEAMS.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&team));
        Ok(team)
    }

    pub fn stream(self, team: &DeviceTeam) -> symcoll::Result<Stream> {
        if self.device[1] as usize != team.ordinal() {
            return Err(Error::Invalid(format!(
                "the array is on GPU {}, but this team uses GPU {}",
                self.device[1],
                team.ordinal()
            )));
        }
        // SAFETY: it is a stream of this device, and frameworks keep theirs for good.
        Ok(unsafe { team.borrow_stream(self.stream) })
    }

    pub fn slice(self, bytes: Bytes, dtype: DType) -> DeviceSlice<'static> {
        let addresses = bytes.addresses();
        // SAFETY: the array is this device's, and its library frees memory in the stream's order.
        unsafe {
            DeviceSlice::from_raw(addresses.start as u64, dtype, addresses.len() / dtype.size())
        }
    }
}

/// One rank's copy of a symmetric array on its GPU.
#[pyclass(frozen, module = "symcoll._native")]
pub struct DeviceMemory {
    pub owner: Arc<(DeviceArray, Arc<DeviceTeam>)>,
    pub gpu: OnGpu,
    pub rank: usize,
}

#[pymethods]
impl DeviceMemory {
    fn peer(&self, rank: usize) -> Self {
        Self { owner: Arc::clone(&self.owner), rank, ..*self }
    }

    fn lend<'py>(
        &self,
        py: Python<'py>,
        element: (u8, u8),
        shape: Vec<i64>,
        versioned: bool,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let (array, team) = &*self.owner;
        let address = team.peer_address(array.all(), self.rank).map_err(raise)? as usize;
        dlpack::lend(
            py,
            (address, array.all().bytes(), self.gpu.device),
            element,
            &shape,
            versioned,
            Box::new(Arc::clone(&self.owner)),
        )
    }
}

/// An array of plain numbers on a GPU.
fn on_gpu(array: &Bound<PyAny>) -> PyResult<(DeviceSlice<'static>, OnGpu)> {
    let view = View::anywhere(array)?;
    let gpu = view
        .gpu
        .filter(|_| view.kind.lanes == 1)
        .ok_or_else(|| invalid("every array must be on the GPU, and not complex"))?;
    Ok((gpu.slice(view.bytes, view.kind.dtype), gpu))
}

/// An int, or a tensor of one element that the kernel will read.
fn number(value: &Bound<PyAny>) -> PyResult<Number<'static>> {
    match value.is_instance_of::<pyo3::types::PyInt>() {
        true => Ok((value.extract::<i128>()? as i64).into()),
        false => on_gpu(value).map(|(slice, _)| slice.into()),
    }
}

/// The team whose symmetric memory `array` is, and the current stream.
fn owner(array: &Bound<PyAny>) -> PyResult<(Arc<DeviceTeam>, Stream)> {
    let (slice, gpu) = on_gpu(array)?;
    let teams = Vec::from_iter(
        TEAMS.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade),
    );
    let team = teams.into_iter().find(|team| team.peer_address(slice, team.rank()).is_ok());
    let team = team.ok_or_else(|| {
        invalid("the array is not this rank's symmetric memory: make it with `Team.zeros`")
    })?;
    gpu.stream(&team).map(|stream| (team, stream)).map_err(raise)
}

/// An array and an offset.
type At<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

fn at((array, offset): &At) -> PyResult<symcoll::device::At<'static>> {
    Ok(on_gpu(array)?.0.at(number(offset)?))
}

/// A target, a source and a count.
type Data<'py> = (At<'py>, At<'py>, Bound<'py, PyAny>);

/// A put, a signal or both. A signal comes with its value, and whether that is added.
#[pyfunction]
pub fn gpu_put(
    py: Python,
    data: Option<Data>,
    signal: Option<(At, Bound<PyAny>, bool)>,
    rank: usize,
) -> PyResult<()> {
    let remote = data.as_ref().map(|data| &data.0).or(signal.as_ref().map(|signal| &signal.0));
    let (team, stream) = owner(&remote.ok_or_else(|| invalid("there is nothing to put"))?.0)?;
    let data = data
        .map(|(target, source, count)| PyResult::Ok((at(&target)?, at(&source)?, number(&count)?)))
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
pub fn gpu_get(py: Python, data: Data, rank: usize) -> PyResult<()> {
    let ((team, stream), target, source, count) =
        (owner(&data.1.0)?, at(&data.0)?, at(&data.1)?, number(&data.2)?);
    py.detach(|| team.get(target, source, count, rank, &stream)).map_err(raise)
}

#[pyfunction]
pub fn gpu_wait_until(py: Python, slot: At, cmp: &str, value: Bound<PyAny>) -> PyResult<()> {
    let ((team, stream), slot, cmp, value) =
        (owner(&slot.0)?, at(&slot)?, comparison(cmp)?, number(&value)?);
    py.detach(|| team.wait_until(slot, cmp, value, None, &stream)).map_err(raise)
}
