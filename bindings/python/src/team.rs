//! A team that any Python thread may use.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use symcoll::{Context, DType, Error, Identity, JobId, Launcher, Receipt, Settings};
use symcoll_core::{lock, with_type};

use crate::allocation::Memory;
use crate::collective::{Arguments, Call};
use crate::device::{DeviceMemory, Devices, Site};
use crate::errors::{in_handler, interrupted, invalid, raise, waiting};
use crate::request::{Mapped, Request};
use crate::view::View;

#[pyclass(frozen, module = "symcoll._native")]
pub struct Team {
    pub context: Context,
    /// `None` once closed.
    team: Mutex<Option<symcoll::Team>>,
    /// The same ranks' devices, from the first call that involves one, and where that call ran.
    devices: Mutex<Option<(Arc<Devices>, Site)>>,
}

#[pyfunction]
pub fn new_job_id() -> PyResult<String> {
    Ok(JobId::random().map_err(raise)?.as_str().into())
}

/// Joins the job of `identity`, or else the launcher's. `SYMCOLL_TIMEOUT` overrides `timeout`.
#[pyfunction]
pub fn join(
    py: Python,
    identity: Option<(String, usize, usize, Option<String>)>,
    timeout: Option<f64>,
) -> PyResult<Team> {
    let mut settings = Settings::default();
    settings.interrupted = interrupted;
    settings.timeout = timeout.map_or(Ok(settings.timeout), duration)?;
    let world = waiting(py, || {
        let identity = identity.map_or_else(Launcher::identity, |(job, rank, size, venue)| {
            let venue = venue.map(|text| text.parse()).transpose()?;
            Ok(venue
                .into_iter()
                .fold(Identity::new(job.into(), rank, size)?, Identity::across_hosts))
        });
        symcoll::init_with(&identity?, settings.with_env()?)
    });
    world.map(Team::from)
}

fn duration(seconds: f64) -> PyResult<Duration> {
    let duration = if seconds == f64::INFINITY {
        Some(Duration::MAX)
    } else {
        Duration::try_from_secs_f64(seconds).ok()
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| invalid(format!("a timeout must be positive, not {seconds}")))
}

impl From<symcoll::Team> for Team {
    fn from(team: symcoll::Team) -> Self {
        Self { context: team.context(), team: Mutex::new(Some(team)), devices: Mutex::default() }
    }
}

impl Team {
    fn with_slot<R: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut Option<symcoll::Team>) -> symcoll::Result<R> + Send,
    ) -> PyResult<R> {
        waiting(py, || match self.team.try_lock() {
            Ok(mut team) => call(&mut team),
            // In these two cases, whoever holds the lock will never release it.
            Err(_) if self.context.check() == Err(Error::Forked) => Err(Error::Forked),
            Err(_) if in_handler() => Err(Error::Invalid(
                "a signal handler cannot use a team that is waiting; it can abort it".into(),
            )),
            Err(_) => call(&mut lock(&self.team)),
        })
    }

    fn devices(&self) -> Option<(Arc<Devices>, Site)> {
        lock(&self.devices).clone()
    }

    fn with_devices<R: Send>(
        &self,
        py: Python,
        site: Site,
        call: impl FnOnce(&Arc<Devices>) -> symcoll::Result<R> + Send,
    ) -> PyResult<R> {
        self.with(py, |host| {
            let team = self.devices().map_or_else(|| site.join(host), |known| Ok(known.0))?;
            *lock(&self.devices) = Some((Arc::clone(&team), site));
            call(&team)
        })
    }

    pub fn with<R: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&symcoll::Team) -> symcoll::Result<R> + Send,
    ) -> PyResult<R> {
        self.with_slot(py, |team| {
            call(team.as_ref().ok_or_else(|| Error::Invalid("the team is closed".into()))?)
        })
    }
}

#[pymethods]
impl Team {
    #[getter]
    fn identity(&self) -> (usize, usize, &str, Vec<usize>) {
        (self.context.rank(), self.context.size(), self.context.name(), self.context.world_ranks())
    }

    #[getter]
    fn hosts(&self) -> Vec<usize> {
        self.context.hosts()
    }

    #[pyo3(signature = (blocks, name, input=None, output=None, op=None, root=None, counts=None, /))]
    #[expect(
        clippy::too_many_arguments,
        reason = "positional arguments are the quickest from Python"
    )]
    fn collective<'py>(
        &self,
        py: Python<'py>,
        blocks: bool,
        name: &str,
        input: Option<Bound<'py, PyAny>>,
        output: Option<Bound<'py, PyAny>>,
        op: Option<Bound<'py, PyAny>>,
        root: Option<Bound<'py, PyAny>>,
        counts: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Request>> {
        let (call, views) = match Call::new(
            &Arguments { name, input, output, op, root, counts },
            self.context.rank(),
        ) {
            Ok(checked) => checked,
            Err(error) => return self.refuse(py).and(Err(error)),
        };
        if let Some(site) = views[1].as_ref().and_then(|view| view.site) {
            return self.with_devices(py, site, |team| call.enqueue(team, site)).map(|()| None);
        }
        if blocks {
            return self.with(py, |team| call.run(team)).map(|()| None);
        }
        let started = self.with(py, |team| Ok(team.start(move |team| call.run(team))))?;
        Ok(Some(Request::new(
            Mapped(started, Box::new(|()| None)),
            views.into_iter().flatten().collect(),
        )))
    }

    /// Stands in for a collective call whose arguments are wrong.
    fn refuse(&self, py: Python) -> PyResult<()> {
        self.with(py, |team| {
            drop(team.start(|team| Err::<(), _>(team.refuse(Error::Invalid(String::new())))));
            // The peers' call may have been on their devices.
            if let Some((team, site)) = self.devices() {
                team.refuse(Error::Invalid(String::new()), &site.stream(&team)?);
            }
            Ok(())
        })
    }

    fn send(&self, py: Python, array: &Bound<PyAny>, rank: usize, tag: u64) -> PyResult<Request> {
        let view = View::new(array)?;
        let (context, bytes, dtype) = (&self.context, view.bytes, view.kind.dtype);
        let started =
            py.detach(|| with_type!(dtype, T => context.start_send::<T, _>(bytes, rank, tag)));
        Ok(Request::new(Mapped(started, Box::new(|_| None)), vec![view]))
    }

    fn recv(
        &self,
        py: Python,
        array: &Bound<PyAny>,
        rank: Option<usize>,
        tag: u64,
    ) -> PyResult<Request> {
        let view = View::new(array)?.writable()?;
        let (context, bytes, kind) = (&self.context, view.bytes, view.kind);
        let started =
            py.detach(|| with_type!(kind.dtype, T => context.start_recv::<T, _>(bytes, rank, tag)));
        let in_elements = move |(_, got): (_, Receipt)| {
            Some(Receipt { count: got.count / kind.lanes.max(1), ..got })
        };
        Ok(Request::new(Mapped(started, Box::new(in_elements)), vec![view]))
    }

    fn allocate(&self, py: Python, bytes: usize) -> PyResult<Memory> {
        Memory::new(self.context.clone(), self.with(py, |team| team.window(bytes))?)
    }

    fn allocate_on(&self, py: Python, device: [i32; 2], bytes: usize) -> PyResult<DeviceMemory> {
        let site = Site::new(device, 0)?;
        let owner = self.with_devices(py, site, |team| {
            Ok((team.symmetric(DType::U8, bytes)?, Arc::clone(team)))
        })?;
        Ok(DeviceMemory { owner: Arc::new(owner), site, rank: self.context.rank() })
    }

    /// Raises what this rank's streams have run into. With `waits`, it lets their calls end first.
    fn check_device(&self, py: Python, waits: bool) -> PyResult<()> {
        let Some((team, _)) = self.devices() else { return Ok(()) };
        waiting(py, || if waits { team.synchronize_all() } else { team.check() })
    }

    fn split(&self, py: Python, colour: usize, key: i64) -> PyResult<Self> {
        self.with(py, |team| team.split(colour, key)).map(Self::from)
    }

    fn subteam(&self, py: Python, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        Ok(self.with(py, |team| team.subteam(&ranks))?.map(Self::from))
    }

    fn subteam_among(&self, py: Python, ranks: Vec<usize>, tag: u64) -> PyResult<Self> {
        waiting(py, || self.context.subteam_among(&ranks, tag)).map(Self::from)
    }

    fn shrink(&self, py: Python) -> PyResult<Self> {
        self.with(py, symcoll::Team::shrink).map(Self::from)
    }

    /// With `settle`, waits for the peers to have made this rank's calls.
    fn close(&self, py: Python, settle: bool) -> PyResult<()> {
        let on_device = if settle { self.check_device(py, true) } else { Ok(()) };
        let devices = lock(&self.devices).take();
        let on_host = self.with_slot(py, |team| {
            drop(devices);
            team.take().filter(|_| settle).map_or(Ok(()), symcoll::Team::close)
        });
        on_device.and(on_host)
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<f64> {
        let timeout = duration(seconds)?;
        self.devices().map(|(team, _)| team.set_timeout(timeout));
        Ok(self.context.set_timeout(timeout).as_secs_f64())
    }

    fn abort(&self, reason: &str) {
        self.context.abort(reason);
        self.devices().into_iter().for_each(|(team, _)| team.abort(reason));
    }

    fn expect_exit(&self) {
        self.context.expect_exit();
    }

    fn fence(&self) -> PyResult<()> {
        self.context.fence().map_err(raise)
    }

    fn quiet(&self, py: Python) -> PyResult<()> {
        waiting(py, || self.context.quiet())
    }
}
