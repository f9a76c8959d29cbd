//! A team whose members each have a GPU.

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use symcoll_collectives::select::Table;
use symcoll_core::{CallKind, Signature};
use symcoll_gpu::layout::{LANE, MAX_RANKS};
use symcoll_gpu::{Allocation, Gpu, HostStatus, Vendor};

use super::array::Owner;
use super::heap::{Heap, Lease, agree};
use super::watchdog::Watchdog;
use super::{DeviceArray, DeviceSlice, KernelContext, Module, Stream};
use crate::helper::lock;
use crate::{Context, DType, Element, Error, Result, Team};

/// The most blocks in a collective. More would add staging, and no bandwidth.
const MAX_LANES: usize = 128;

/// What a GPU copies in the time of one more meeting, in bytes.
const MEETING: usize = 512 << 10;

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// AMD GPUs.
    #[cfg(feature = "hip")]
    Hip,
    /// NVIDIA GPUs.
    #[cfg(feature = "cuda")]
    Cuda,
}

impl Backend {
    /// How many devices there are. A missing library, or none at all, is an error.
    pub fn devices(self) -> Result<usize> {
        Gpu::count(self.vendor())
    }

    /// The model of a device.
    pub fn device_name(self, ordinal: usize) -> Result<String> {
        Ok(Gpu::open(self.vendor(), ordinal)?.name.clone())
    }

    fn vendor(self) -> Vendor {
        match self {
            #[cfg(feature = "hip")]
            Self::Hip => Vendor::Hip,
            #[cfg(feature = "cuda")]
            Self::Cuda => Vendor::Cuda,
        }
    }
}

/// One rank's handle on a team of up to 16 GPUs on one host. Any thread may use it.
///
/// Every member makes the same collective calls in the same order. Like freeing any device memory,
/// dropping it waits for the device's work, so ranks that are threads should [`Self::close`] it.
pub struct DeviceTeam {
    pub(super) gpu: &'static Gpu,
    pub(super) table: Table,
    /// The most blocks that every rank can have resident at once.
    pub(super) max_lanes: usize,
    /// Each rank's rings and packets, as mapped here.
    pub(super) lanes: [u64; MAX_RANKS],
    pub(super) order: Mutex<Order>,
    heap: RwLock<Heap>,
    heap_table: u64,
    /// Ordinary allocations, with their sizes.
    private: Mutex<Vec<(usize, Arc<Allocation>)>>,
    context: Context,
    /// For the library's own copies.
    stream: Stream,
    _lanes: Lease,
    watchdog: Watchdog,
}

/// What keeps a team's collective calls in order.
pub(super) struct Order {
    /// The same ranks on the host, for allocating and for failure.
    pub host: Team,
    pub calls: u64,
    pub last_stream: Option<Stream>,
}

impl DeviceTeam {
    /// Gives each member of `team` the device with its `ordinal`. This is a collective call.
    ///
    /// If any member lacks the library or the device, all get its error. The first call on a machine
    /// compiles the kernels, which takes some seconds.
    pub fn new(team: &Team, backend: Backend, ordinal: usize) -> Result<Self> {
        let (host, size) = (team.split(0, 0)?, team.size());
        host.set_timeout(team.group.timeout());
        if size > MAX_RANKS {
            return Err(Error::Invalid(format!(
                "a team of GPUs has up to {MAX_RANKS} ranks, not {size}"
            )));
        }
        let (gpu, resident_blocks, stream, mut heap, watchdog) = agree(
            &host,
            (|| {
                let gpu = Gpu::open(backend.vendor(), ordinal)?;
                let (resident_blocks, stream) = (gpu.library()?.resident_blocks, Stream::new(gpu)?);
                let watchdog = Watchdog::start(HostStatus::new(gpu)?, Arc::clone(&host.group))?;
                Heap::new(gpu, &stream).map(|heap| (gpu, resident_blocks, stream, heap, watchdog))
            })(),
        )?;

        // Ranks that share a device share its multiprocessors.
        let device = Signature::new(CallKind::Split)
            .list(&Vec::from_iter(gpu.bus_id.bytes().map(usize::from)))
            .0[2];
        let devices =
            host.exchange(Signature::new(CallKind::Split).count(backend as usize), &[device])?;
        let mut max_lanes = [(resident_blocks
            / devices.iter().filter(|&&other| other == device).count())
        .clamp(1, MAX_LANES) as u64];
        host.allreduce_in_place(&mut max_lanes, crate::Op::Min)?;
        let max_lanes = max_lanes[0] as usize;

        let (address, lease) =
            heap.allocate(&host, &stream, Signature::new(CallKind::Window), max_lanes * LANE)?;
        let place = heap.locate(host.rank(), address..address).unwrap_or_default();
        Ok(Self {
            gpu,
            table: Table::with_meeting(MEETING, host.group.job().platform.forced, size),
            max_lanes,
            lanes: std::array::from_fn(
                |rank| if rank < size { heap.address(rank, place) } else { 0 },
            ),
            heap_table: heap.table.address(),
            heap: RwLock::new(heap),
            private: Mutex::default(),
            context: host.context(),
            order: Mutex::new(Order { host, calls: 0, last_stream: None }),
            stream,
            _lanes: lease,
            watchdog,
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.context.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.context.size()
    }

    /// This rank's device.
    pub fn ordinal(&self) -> usize {
        self.gpu.ordinal()
    }

    /// A new stream on this rank's device.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self.gpu)
    }

    /// Allocates `count` zeroed elements on every member. This is a collective call.
    ///
    /// Large collectives use it with no staging, and one-sided calls can reach it. Once every member
    /// has dropped an array, a later allocation may wait for the device's work and reuse it.
    pub fn symmetric(&self, dtype: DType, count: usize) -> Result<DeviceArray> {
        self.check()?;
        let (order, signature) =
            (lock(&self.order), Signature::new(CallKind::Window).dtype(dtype).count(count));
        let mut heap = self.heap.write().unwrap_or_else(PoisonError::into_inner);
        let (address, lease) = heap.allocate(
            &order.host,
            &self.stream,
            signature,
            count.saturating_mul(dtype.size()),
        )?;
        Ok(DeviceArray::new(address, dtype, count, Owner::Symmetric { _lease: lease }))
    }

    /// Allocates `count` zeroed elements of ordinary device memory.
    ///
    /// Freeing would hold up the launches of other threads, so a dropped array stays with the team.
    /// A later call may wait for the device's work and reuse it.
    pub fn private(&self, dtype: DType, count: usize) -> Result<DeviceArray> {
        let (bytes, mut pool) = (count.saturating_mul(dtype.size()), lock(&self.private));
        let is_spare = |memory: &Arc<Allocation>| Arc::strong_count(memory) == 1;
        let memory = match pool
            .iter()
            .filter(|(size, memory)| *size >= bytes && is_spare(memory))
            .min_by_key(|entry| entry.0)
        {
            Some((_, spare)) => self.gpu.synchronize().map(|()| Arc::clone(spare))?,
            None => {
                let fresh = Arc::new(Allocation::new(self.gpu, bytes, false).or_else(|_| {
                    pool.retain(|entry| !is_spare(&entry.1));
                    Allocation::new(self.gpu, bytes, false)
                })?);
                pool.push((bytes, Arc::clone(&fresh)));
                fresh
            }
        };
        self.stream.zero(memory.address(), bytes)?;
        Ok(DeviceArray::new(memory.address(), dtype, count, Owner::Private { _memory: memory }))
    }

    /// Waits for `stream`, and copies `source` to the start of `target`.
    pub fn upload<T: Element>(
        &self,
        target: DeviceSlice,
        source: &[T],
        stream: &Stream,
    ) -> Result<()> {
        let target = typed::<T>(target)?.slice(0..source.len())?;
        self.synchronize(stream)
            .and_then(|()| stream.upload(target.address(), bytemuck::cast_slice(source)))
    }

    /// Waits for `stream`, and copies `source` to the host.
    pub fn download<T: Element>(&self, source: DeviceSlice, stream: &Stream) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); typed::<T>(source)?.count()];
        self.synchronize(stream)?;
        stream
            .download(bytemuck::cast_slice_mut(&mut elements), source.address())
            .map(|()| elements)
    }

    /// Waits for the work on `stream`. Only if this succeeds can its results be trusted.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        let finished = self.check().and_then(|()| stream.synchronize());
        self.check().and(finished.inspect_err(|error| self.abort(&error.to_string())))
    }

    /// The team's failure, if one is known yet.
    pub fn check(&self) -> Result<()> {
        if self.context.group.is_inherited() {
            Err(Error::Forked)
        } else {
            self.watchdog.watch.check()
        }
    }

    /// Fails the team on every member, which ends the kernels that are waiting.
    pub fn abort(&self, reason: &str) {
        self.context.abort(reason);
    }

    /// Sets how long later kernels of this rank wait, and returns the earlier limit.
    pub fn set_timeout(&self, timeout: std::time::Duration) -> std::time::Duration {
        self.context.set_timeout(timeout)
    }

    /// What a kernel that includes `symcoll.hpp` takes as its `symcoll::Context`.
    pub fn context(&self) -> KernelContext {
        KernelContext {
            rank: self.rank() as i32,
            size: self.size() as i32,
            timeout_ns: self.context.group.timeout().as_nanos().try_into().unwrap_or(u64::MAX),
            status: self.watchdog.watch.status.address(),
            heap: self.heap_table,
        }
    }

    /// Compiles a program's own kernels, which may include `symcoll.hpp`. This is a collective call,
    /// since loading code can wait for a kernel that a peer has already started.
    pub fn compile<const N: usize>(
        &self,
        source: &str,
        kernels: [&str; N],
    ) -> Result<[super::Kernel; N]> {
        let host = &lock(&self.order).host;
        let loaded = Module::compile(self.gpu, source)
            .and_then(|module| kernels.into_iter().map(|name| module.kernel(name)).collect());
        let loaded: Vec<_> = agree(host, loaded)?;
        loaded.try_into().map_err(|_| Error::Device("a kernel went missing".into()))
    }

    /// Waits for the work on `stream` and for every member to have done so, checks that they made
    /// the same calls, and leaves.
    pub fn close(self, stream: &Stream) -> Result<()> {
        self.barrier(stream)?;
        self.synchronize(stream)?;
        lock(&self.order).host.barrier()?;
        self.context.group.close();
        Ok(())
    }

    pub(super) fn heap(&self) -> RwLockReadGuard<'_, Heap> {
        self.heap.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The address of `rank`'s copy of `slice`, as mapped in this process.
    pub fn peer_address(&self, slice: DeviceSlice, rank: usize) -> Result<u64> {
        if rank >= self.size() {
            return Err(Error::Invalid(format!(
                "there is no rank {rank} in a team of {}",
                self.size()
            )));
        }
        let place = self.heap().locate(self.rank(), slice.addresses()).ok_or_else(|| {
            Error::Invalid("the array is not this team's symmetric memory".into())
        })?;
        Ok(self.heap().address(rank, place))
    }
}

impl Drop for DeviceTeam {
    fn drop(&mut self) {
        // Kernels use the status page, and need the watchdog to end them.
        if !self.context.group.is_inherited() {
            let _ = self.gpu.synchronize();
        }
    }
}

fn typed<T: Element>(slice: DeviceSlice) -> Result<DeviceSlice> {
    let error = || Error::Invalid(format!("the array holds {}, not {}", slice.dtype(), T::DTYPE));
    (slice.dtype() == T::DTYPE).then_some(slice).ok_or_else(error)
}
