//! Where an array on a GPU or an NPU is: its device and its stream.

use std::sync::Arc;

use pyo3::prelude::*;
use symcoll::Error;
use symcoll::device::Backend;
use symcoll::raw::{Devices, RawStream, Target};

use crate::dlpack;
use crate::errors::invalid;

#[derive(Clone, Copy, PartialEq)]
pub struct Location {
    pub backend: Backend,
    pub ordinal: usize,
    /// The stream that the array's library is working on. An allocation has none.
    stream: Option<RawStream>,
}

impl Location {
    /// The location of a DLPack device type and ordinal, which is `None` for the CPU.
    pub fn new([kind, ordinal]: [i32; 2], stream: Option<usize>) -> PyResult<Option<Self>> {
        let backend = match kind {
            dlpack::CPU => return Ok(None),
            dlpack::CUDA => Backend::Cuda,
            dlpack::ROCM => Backend::Hip,
            dlpack::NPU => Backend::Acl,
            _ => {
                return Err(invalid(format!(
                    "the array is on DLPack device type {kind}, not on the CPU, a GPU or an NPU"
                )));
            }
        };
        // SAFETY: the handle is a stream of this device, and frameworks never destroy theirs.
        let stream = stream.map(|handle| unsafe { RawStream::new(handle) });
        Ok(Some(Self { backend, ordinal: ordinal as usize, stream }))
    }

    /// The target for a call of `team` here. `Team.synchronize` will wait for its stream.
    pub fn target<H>(self, team: &Arc<Devices>) -> symcoll::Result<Target<'_, H>> {
        let (theirs, ours) = (self.ordinal, team.ordinal());
        if theirs != ours {
            return Err(Error::Invalid(format!(
                "the array is on device {theirs}, but this team uses device {ours}"
            )));
        }
        self.stream.into_iter().for_each(|stream| team.track(stream));
        Ok(Target::Device(team, self.stream.unwrap_or_default()))
    }
}

/// Device memory that is known by its address, and the stream on which to use it.
#[pyclass(frozen, module = "symcoll._native")]
pub struct DeviceView {
    pub address: usize,
    pub bytes: usize,
    /// A DLPack type code, and bits.
    pub element: (u8, u8),
    device: [i32; 2],
    /// A handle, or a function that returns one.
    stream: Py<PyAny>,
    _owner: Py<PyAny>,
}

#[pymethods]
impl DeviceView {
    #[new]
    fn new(
        address: usize,
        bytes: usize,
        element: (u8, u8),
        device: [i32; 2],
        stream: Py<PyAny>,
        owner: Py<PyAny>,
    ) -> PyResult<Self> {
        address
            .checked_add(bytes)
            .ok_or_else(|| invalid("the array ends past the last address"))?;
        Ok(Self { address, bytes, element, device, stream, _owner: owner })
    }
}

impl DeviceView {
    pub fn location(&self, py: Python) -> PyResult<Location> {
        let stream = self.stream.bind(py);
        let handle = if stream.is_callable() { stream.call0()? } else { stream.clone() };
        Location::new(self.device, Some(handle.extract()?))?.ok_or_else(|| invalid("not a device"))
    }
}
