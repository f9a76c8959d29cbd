//! What a backend does with a team's calls, once their arguments have been checked.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use symcoll_collectives::Call;
use symcoll_core::executor::Area;
use symcoll_device::calls::OneSided;
use symcoll_device::{Descriptors, Operation, Stream, StreamInner};

use super::Backend;
use super::heap::Heap;
use super::relay::Relay;
use crate::{Error, Result, Team};

/// One rank's side of one collective.
pub(super) struct LaunchArguments<'a> {
    pub call: &'a Call<'a>,
    /// Its place among the team's collectives, from 1.
    pub number: u64,
    /// The addresses of the input and of the output.
    pub buffers: [Range<u64>; 2],
    /// The same ranks on the host.
    pub host: &'a Team,
    /// Where each rank has some of those buffers mapped, if they are symmetric.
    pub descriptors: &'a dyn Fn(&[Area]) -> Option<Descriptors>,
    pub stream: &'a Stream,
}

/// Whose memory a one-sided call reaches.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub rank: usize,
    /// Whether that is the source of a transfer.
    pub is_read: bool,
}

impl From<usize> for Target {
    fn from(rank: usize) -> Self {
        Self { rank, is_read: false }
    }
}

/// An error from either kind of call fails the team.
pub(super) trait Runner: Any + Send + Sync {
    fn collective(&self, turn: &LaunchArguments) -> Result<()>;

    fn one_sided(&self, call: &OneSided, target: Target, stream: &Stream) -> Result<()>;

    /// Readies a new stream.
    fn prime(&self, _stream: &Stream) -> Result<()> {
        Ok(())
    }

    /// The team's failure, after taking in any that the device has reported.
    fn check(&self) -> Result<()>;

    fn operations(&self) -> Vec<Operation>;
}

/// Sets up the runner for the device of `heap`. This is a collective call.
pub(super) fn start(backend: Backend, host: &Team, heap: &mut Heap) -> Result<Arc<dyn Runner>> {
    if host.group.remote().is_some() {
        return Ok(Arc::new(Relay::new(backend, host, heap)?));
    }
    let device: &'static dyn Any = heap.stream.device();
    #[cfg(any(feature = "hip", feature = "cuda"))]
    if let Some(gpu) = device.downcast_ref() {
        return Ok(Arc::new(super::gpu::GpuRunner::new(gpu, host, heap)?));
    }
    #[cfg(feature = "acl")]
    if let Some(npu) = device.downcast_ref() {
        return Ok(Arc::new(super::npu::NpuRunner::new(npu, host, heap)?));
    }
    Err(Error::Device("this build has no backend for the device".into()))
}
