//! A team's calls on a GPU: each is one kernel.

#[allow(unsafe_code)]
mod launch;
mod program;
mod watchdog;

use std::any::Any;
use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of};
use symcoll_collectives::select::Table;
use symcoll_core::executor::chunk_capacity;
use symcoll_core::{CallKind, Signature};
use symcoll_device::{Allocation, Device, MAX_RANKS, StreamInner};
use symcoll_gpu::layout::{self, LANE};
use symcoll_gpu::{Gpu, HostStatus};
use symcoll_runtime::Group;

use self::watchdog::Watchdog;
use super::heap::{AllocationGuard, Heap, agree};
use super::{DeviceTeam, Kernel, KernelContext, Module, Stream};
use crate::{Error, Op, Result, Team};

/// The most blocks in a collective. More would add staging, and no bandwidth.
const MAX_LANES: usize = 128;

/// What a GPU copies in the time of one more meeting, in bytes.
const SYNC_COST: usize = 512 << 10;

pub(super) struct GpuRunner {
    gpu: &'static Gpu,
    group: Arc<Group>,
    table: Table,
    /// The most blocks that every rank can have resident at once.
    max_lanes: usize,
    /// Each rank's rings and packets, as mapped here.
    lanes: [u64; MAX_RANKS],
    /// What kernels know of the heap.
    segments: Allocation,
    _lanes: AllocationGuard,
    watchdog: Watchdog,
}

impl GpuRunner {
    pub fn new(gpu: &'static Gpu, host: &Team, heap: &mut Heap) -> Result<Self> {
        let (group, size, stream) = (Arc::clone(&host.group), host.size(), heap.stream.clone());
        let prepare = || {
            let segments = gpu.allocate(layout::HEAP)?;
            stream.zero(segments.address(), layout::HEAP)?;
            let watchdog = Watchdog::start(HostStatus::new(gpu)?, Arc::clone(&group))?;
            Ok((gpu.library()?.resident_blocks, segments, watchdog))
        };
        let (resident_blocks, segments, watchdog) = agree(host, prepare())?;

        let table = segments.address();
        heap.listener = Some(Box::new(move |number, bytes, copies, segments| {
            let entry = layout::Segment { bytes: bytes as u64, copies };
            let offset = layout::HEAP_SEGMENTS + number * size_of_val(&entry);
            stream.upload(table + offset as u64, bytes_of(&entry))?;
            stream.upload(table + layout::HEAP_COUNT as u64, bytes_of(&(segments as u64)))
        }));

        // Ranks that share a device share its multiprocessors.
        let devices = host.exchange(Signature::new(CallKind::Split), &[gpu.id()])?;
        let sharers = devices.iter().filter(|&&other| other == gpu.id()).count();
        let mut max_lanes = [(resident_blocks / sharers).clamp(1, MAX_LANES) as u64];
        host.allreduce_in_place(&mut max_lanes, Op::Min)?;
        let max_lanes = max_lanes[0] as usize;

        let (lanes, _lanes) = heap.staging(host, max_lanes * LANE)?;
        let table = Table::with_sync_cost(
            SYNC_COST,
            chunk_capacity(size),
            group.job().platform.forced,
            size,
        );
        Ok(Self { gpu, group, table, max_lanes, lanes, segments, _lanes, watchdog })
    }

    fn context(&self, is_stream_borrowed: bool) -> KernelContext {
        KernelContext {
            traps: self.group.stops_stream(is_stream_borrowed).into(),
            rank: self.group.rank() as i32,
            size: self.group.size() as i32,
            timeout_ns: self.group.timeout().as_nanos().try_into().unwrap_or(u64::MAX),
            status: self.watchdog.monitor.status.address(),
            heap: self.segments.address(),
        }
    }
}

impl DeviceTeam {
    /// What a kernel that includes `symcoll.hpp` takes as its `symcoll::Context`. A team that is
    /// not of GPUs gives one with no ranks.
    pub fn context(&self) -> KernelContext {
        self.on_gpu().map_or(KernelContext::zeroed(), |gpu| gpu.context(false))
    }

    /// [`Self::context`] for a kernel on `stream`. If that is borrowed, a wait that fails stops it.
    pub fn context_on(&self, stream: &Stream) -> KernelContext {
        stream.add_user(&self.health);
        self.on_gpu().map_or(KernelContext::zeroed(), |gpu| gpu.context(stream.is_borrowed()))
    }

    /// Compiles a program's own kernels, which may include `symcoll.hpp`. This is a collective call,
    /// since loading code can wait for a kernel that a peer has already started.
    pub fn compile<const N: usize>(&self, source: &str, kernels: [&str; N]) -> Result<[Kernel; N]> {
        let order = self.begin_host_call()?;
        let (gpu, host) = (self.on_gpu()?.gpu, &order.host);
        let loaded = Module::compile(gpu, source)
            .and_then(|module| kernels.into_iter().map(|name| module.kernel(name)).collect());
        let loaded: Vec<_> = agree(host, loaded)?;
        loaded.try_into().map_err(|_| Error::Device("a kernel went missing".into()))
    }

    fn on_gpu(&self) -> Result<&GpuRunner> {
        let runner = (&*self.runner as &dyn Any).downcast_ref();
        runner.ok_or_else(|| Error::Device("only a GPU runs a program's own kernels".into()))
    }
}
