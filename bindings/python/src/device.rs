//! Arrays on a GPU or an NPU: their teams, their streams and their symmetric memory.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use symcoll::device::{Backend, DeviceArray, DeviceSlice, DeviceTeam, Stream};
use symcoll::{DType, Error};
use symcoll_core::lock;

use crate::dlpack;
use crate::errors::{invalid, raise};
use crate::view::Bytes;

/// Every team of devices, so that an operator can find the one whose memory it is given.
static TEAMS: Mutex<Vec<Weak<Devices>>> = Mutex::new(Vec::new());

pub struct Devices {
    team: DeviceTeam,
    /// Memory for results that go back to Python. Allocating it anew could wait for the device.
    spare: Mutex<Vec<DeviceArray>>,
    /// The streams that have had calls since the last [`Self::synchronize_all`], by handle.
    used: Mutex<BTreeMap<usize, Stream>>,
}

impl Devices {
    /// The team whose symmetric memory `slice` is.
    pub fn owning(slice: DeviceSlice) -> PyResult<Arc<Self>> {
        let teams = Vec::from_iter(lock(&TEAMS).iter().filter_map(Weak::upgrade));
        let team = teams.into_iter().find(|team| team.peer_address(slice, team.rank()).is_ok());
        team.ok_or_else(|| {
            invalid("the array is not this rank's symmetric memory: make it with `Team.zeros`")
        })
    }

    /// Waits for the team's calls, on whichever streams they were made.
    pub fn synchronize_all(&self) -> symcoll::Result<()> {
        let used = std::mem::take(&mut *lock(&self.used));
        used.values().try_for_each(|stream| self.synchronize(stream)).and_then(|()| self.check())
    }

    /// Lends `bytes` of device memory to work that has ended when it returns.
    pub fn with_scratch<R>(
        &self,
        bytes: usize,
        work: impl FnOnce(DeviceSlice) -> symcoll::Result<R>,
    ) -> symcoll::Result<R> {
        let spare = lock(&self.spare).pop().filter(|spare| spare.all().bytes() >= bytes);
        let scratch =
            spare.map_or_else(|| self.private(DType::U8, bytes.next_power_of_two()), Ok)?;
        let outcome = work(scratch.slice(0..bytes)?);
        lock(&self.spare).push(scratch);
        outcome
    }
}

impl Deref for Devices {
    type Target = DeviceTeam;

    fn deref(&self) -> &DeviceTeam {
        &self.team
    }
}

/// Where an array is, and the stream that its library is working on.
#[derive(Clone, Copy, PartialEq)]
pub struct Site {
    device: [i32; 2],
    backend: Backend,
    stream: usize,
}

impl Site {
    /// `device` is a DLPack type and an ordinal.
    pub fn new(device: [i32; 2], stream: usize) -> PyResult<Self> {
        let backend = match device[0] {
            dlpack::CUDA => Backend::Cuda,
            dlpack::ROCM => Backend::Hip,
            dlpack::NPU => Backend::Acl,
            other => {
                return Err(invalid(format!(
                    "the array is on DLPack device type {other}, not on the CPU, a GPU or an NPU"
                )));
            }
        };
        Ok(Self { device, backend, stream })
    }

    /// Gives the members of `host` this device each. This is a collective call.
    pub fn join(self, host: &symcoll::Team) -> symcoll::Result<Arc<Devices>> {
        let team = DeviceTeam::new(host, self.backend, self.device[1] as usize)?;
        let (team, mut teams) = (
            Arc::new(Devices { team, spare: Mutex::default(), used: Mutex::default() }),
            lock(&TEAMS),
        );
        teams.retain(|team| team.strong_count() > 0);
        teams.push(Arc::downgrade(&team));
        Ok(team)
    }

    pub fn check_device(self, team: &Devices) -> symcoll::Result<()> {
        if self.device[1] as usize != team.ordinal() {
            return Err(Error::Invalid(format!(
                "the array is on device {}, but this team uses device {}",
                self.device[1],
                team.ordinal()
            )));
        }
        Ok(())
    }

    pub fn stream(self, team: &Devices) -> symcoll::Result<Stream> {
        self.check_device(team)?;
        // SAFETY: it is a stream of this device, and frameworks keep theirs for good.
        let stream = unsafe { team.borrow_stream(self.stream) };
        Ok(lock(&team.used).entry(self.stream).or_insert(stream).clone())
    }

    pub fn slice(self, bytes: Bytes, dtype: DType) -> DeviceSlice<'static> {
        let addresses = bytes.addresses();
        // SAFETY: the array is this device's, and its library frees memory in the stream's order.
        unsafe {
            DeviceSlice::from_raw(addresses.start as u64, dtype, addresses.len() / dtype.size())
        }
    }
}

/// One rank's copy of a symmetric array on its device.
#[pyclass(frozen, module = "symcoll._native")]
pub struct DeviceMemory {
    pub owner: Arc<(DeviceArray, Arc<Devices>)>,
    pub site: Site,
    pub rank: usize,
}

#[pymethods]
impl DeviceMemory {
    fn peer(&self, rank: usize) -> Self {
        Self { owner: Arc::clone(&self.owner), rank, ..*self }
    }

    #[getter]
    fn address(&self) -> PyResult<usize> {
        let (array, team) = &*self.owner;
        Ok(team.peer_address(array.all(), self.rank).map_err(raise)? as usize)
    }

    fn lend<'py>(
        &self,
        py: Python<'py>,
        element: (u8, u8),
        shape: Vec<i64>,
        versioned: bool,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        dlpack::lend(
            py,
            (self.address()?, self.owner.0.all().bytes(), self.site.device),
            element,
            &shape,
            versioned,
            Box::new(Arc::clone(&self.owner)),
        )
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
    /// A handle, or a function that gives one.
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
    pub fn site(&self, py: Python) -> PyResult<Site> {
        let stream = self.stream.bind(py);
        Site::new(
            self.device,
            if stream.is_callable() { stream.call0()? } else { stream.clone() }.extract()?,
        )
    }
}
