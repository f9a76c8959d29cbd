//! A team whose members each have a device.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::time::{Duration, Instant};

use symcoll_core::{CallKind, Signature, lock, zeroed};
use symcoll_device::{Allocation, Device, Health, MAX_RANKS, StreamInner};
use symcoll_runtime::Group;

use super::array::Owner;
use super::heap::{Heap, Segments, agree};
use super::runner::{self, Runner};
use super::{Backend, DeviceArray, DeviceSlice, Operation, Stream};
use crate::{Cause, Context, DType, Element, ElementType, Error, Result, Team, Timeout};

/// How long a wait for a stream goes on before it sleeps between looks.
const PATIENT: Duration = Duration::from_millis(20);

/// Dropped ordinary arrays of up to this many bytes in all are kept for reuse, however small they are.
const SPARE: usize = 64 << 20;

/// One rank's handle on a team of GPUs or NPUs: up to 16 on one host, or any number across hosts.
/// Any thread may use it, but collective calls from two threads at once fail the team.
///
/// Every member makes the same collective calls in the same order. Like freeing any device memory,
/// dropping it waits for the device's work, so ranks that are threads should [`Self::close`] it.
pub struct DeviceTeam {
    device: &'static dyn Device,
    pub(super) runner: Arc<dyn Runner>,
    order: Mutex<Order>,
    pub(super) segments: Segments,
    /// For the library's own copies, and for refused calls.
    pub(super) own_stream: Stream,
    /// What the streams that have had its work ask for errors.
    pub(super) health: Arc<dyn Health>,
    last_error: Arc<OnceLock<Error>>,
    /// The first stream to give out, which was made before any rank could queue work.
    spare: Mutex<Option<Stream>>,
    /// Ordinary allocations, with their sizes.
    private: Mutex<Vec<(usize, Arc<Allocation>)>>,
    context: Context,
}

/// What keeps a team's collective calls in order.
pub(super) struct Order {
    /// The same ranks on the host, for allocating and for failure.
    pub host: Team,
    pub calls: u64,
    pub last_stream: Option<Stream>,
    heap: Heap,
}

/// Outlives its team, since results that came after a failure stay wrong.
struct TeamHealth {
    runner: Weak<dyn Runner>,
    /// The failure that the team had when it was dropped.
    last_error: Arc<OnceLock<Error>>,
}

impl Health for TeamHealth {
    fn check(&self) -> Result<()> {
        match self.last_error.get() {
            Some(error) => Err(error.clone()),
            None => self.runner.upgrade().map_or(Ok(()), |runner| runner.check()),
        }
    }

    fn is_retired(&self) -> bool {
        self.runner.strong_count() == 0 && self.last_error.get().is_none()
    }
}

impl DeviceTeam {
    /// Gives each member of `team` the device with its `ordinal`. This is a collective call.
    ///
    /// If any member lacks the library or the device, all get its error. The first call on a machine
    /// compiles a GPU's kernels, which takes some seconds.
    pub fn new(team: &Team, backend: Backend, ordinal: usize) -> Result<Self> {
        let (host, size) = (team.split(0, 0)?, team.size());
        host.replace_timeout(team.group.attributed_timeout());
        if size > MAX_RANKS && host.group.remote().is_none() {
            return Err(Error::Invalid(format!(
                "a team of devices on one host has up to {MAX_RANKS} ranks, not {size}"
            )));
        }
        host.exchange(Signature::new(CallKind::Split).list(&[backend as usize]), &[0u8])?;
        let mut heap = Heap::new(agree(&host, backend.open(ordinal).and_then(Device::stream))?);
        let (device, runner) = (heap.stream.device(), runner::start(backend, &host, &mut heap)?);
        let last_error = Arc::<OnceLock<Error>>::default();
        Ok(Self {
            health: Arc::new(TeamHealth {
                runner: Arc::downgrade(&runner),
                last_error: Arc::clone(&last_error),
            }),
            last_error,
            spare: Mutex::new(Some(agree(&host, new_stream(device, &*runner))?)),
            device,
            runner,
            segments: heap.segments.clone(),
            own_stream: heap.stream.clone(),
            private: Mutex::default(),
            context: host.context(),
            order: Mutex::new(Order { host, calls: 0, last_stream: None, heap }),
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
        self.device.ordinal()
    }

    /// A new stream on this rank's device.
    pub fn stream(&self) -> Result<Stream> {
        let spare = lock(&self.spare).take();
        let stream =
            spare.map_or_else(|| self.or_abort(new_stream(self.device, &*self.runner)), Ok)?;
        stream.add_user(&self.health);
        Ok(stream.guarded(AbortOnPanic(Arc::downgrade(&self.context.group))))
    }

    /// A stream of the program's own, such as a framework's current one.
    ///
    /// Its later work would consume the garbage that a failed call leaves. So such a call fails the
    /// GPU's context, or on an NPU ends the process, unless [`Settings::device_errors`] says otherwise.
    ///
    /// [`Settings::device_errors`]: crate::Settings::device_errors
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of this team's device, or zero for the default one, and stay so until
    /// the team has made a collective call on another.
    #[allow(unsafe_code)]
    pub unsafe fn borrow_stream(&self, raw: usize) -> Stream {
        // SAFETY: the caller vouches for it.
        unsafe { Stream::borrowed(self.device, raw) }
    }

    /// Which operations this rank's device does itself, and which a host thread does for it.
    pub fn operations(&self) -> Vec<Operation> {
        self.runner.operations()
    }

    /// Allocates `count` zeroed elements on every member. This is a collective call.
    ///
    /// Large collectives use it with no staging, and one-sided calls can reach it. Once every member
    /// has dropped an array, a later allocation may wait for the device's work and reuse it.
    pub fn symmetric(&self, element: impl Into<ElementType>, count: usize) -> Result<DeviceArray> {
        let element @ ElementType { dtype, .. } = element.into();
        let Order { host, heap, .. } = &mut *self.begin_host_call()?;
        let signature = Signature::new(CallKind::Window).dtype(element).count(count);
        let (address, guard) =
            heap.allocate(host, signature, count.saturating_mul(dtype.size()))?;
        Ok(DeviceArray::new(address, dtype, count, Owner::Symmetric { _guard: guard }))
    }

    /// Allocates `count` zeroed elements of ordinary device memory.
    ///
    /// Freeing would hold up the launches of other threads, so a dropped array stays with the team.
    /// A later call may wait for the device's work and reuse it, or free it if it is too small.
    pub fn private(&self, dtype: DType, count: usize) -> Result<DeviceArray> {
        match self.take_private(dtype, count) {
            lacking @ Err(Error::Exhausted(_)) => lacking,
            outcome => self.or_abort(outcome),
        }
    }

    fn take_private(&self, dtype: DType, count: usize) -> Result<DeviceArray> {
        let (bytes, mut pool) = (count.saturating_mul(dtype.size()), lock(&self.private));
        let is_spare = |memory: &Arc<Allocation>| Arc::strong_count(memory) == 1;
        let memory = match pool
            .iter()
            .filter(|(size, memory)| *size >= bytes && is_spare(memory))
            .min_by_key(|entry| entry.0)
        {
            Some((_, spare)) => self.device.synchronize().map(|()| Arc::clone(spare))?,
            None => {
                let spare: usize =
                    pool.iter().filter(|entry| is_spare(&entry.1)).map(|entry| entry.0).sum();
                if spare > SPARE {
                    pool.retain(|entry| !is_spare(&entry.1));
                }
                let fresh = Arc::new(self.device.allocate(bytes).or_else(|error| {
                    let Error::Exhausted(_) = error else { return Err(error) };
                    pool.retain(|entry| !is_spare(&entry.1));
                    self.device.allocate(bytes)
                })?);
                pool.push((bytes, Arc::clone(&fresh)));
                fresh
            }
        };
        self.own_stream.zero(memory.address(), bytes)?;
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
        self.synchronize(stream)?;
        self.or_abort(stream.upload(target.address(), bytemuck::cast_slice(source)))
    }

    /// Waits for `stream`, and copies `source` to the host.
    pub fn download<T: Element>(&self, source: DeviceSlice, stream: &Stream) -> Result<Vec<T>> {
        let mut elements = zeroed(typed::<T>(source)?.count())?;
        self.synchronize(stream)?;
        self.or_abort(stream.download(bytemuck::cast_slice_mut(&mut elements), source.address()))?;
        Ok(elements)
    }

    /// Waits for the work on `stream`. Only if this succeeds can its results be trusted.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        self.check()?;
        // The runtime's own wait would see neither Ctrl-C nor a failure that only `check` carries over.
        let (group, started) = (&self.context.group, Instant::now());
        while !self.or_abort(stream.device().is_idle(stream))? && self.check().is_ok() {
            if started.elapsed() < PATIENT {
                std::thread::yield_now();
            } else if (group.job().settings.interrupted)() {
                group.fail("synchronize".into(), Cause::Interrupted { rank: self.rank() });
            } else {
                std::thread::sleep((started.elapsed() / 256).min(Duration::from_millis(1)));
            }
        }
        // Another team's failure on this stream is no reason to fail this one.
        self.or_abort(stream.device().drain(stream)).and_then(|()| self.check())?;
        stream.check_users()
    }

    /// The team's failure, if one is known yet.
    pub fn check(&self) -> Result<()> {
        if self.context.group.is_inherited() { Err(Error::Forked) } else { self.runner.check() }
    }

    /// Refuses work on a failed team, or on another device's stream.
    pub(super) fn admit(&self, stream: &Stream) -> Result<()> {
        self.check()?;
        let is_own = std::ptr::addr_eq(stream.device(), self.device);
        is_own
            .then(|| stream.add_user(&self.health))
            .ok_or_else(|| Error::Invalid("the stream belongs to another device".into()))
    }

    /// Fails the team if a runtime call has failed, as peers would wait for work that never ran.
    pub(super) fn or_abort<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            // A driver's error may only be the result of a failure that a kernel has reported.
            if self.check().is_ok() {
                self.abort(&error.to_string());
            }
            self.check().err().unwrap_or(error)
        })
    }

    /// Fails the team on every member, which releases the streams that are waiting.
    pub fn abort(&self, reason: &str) {
        self.context.abort(reason);
    }

    /// Sets how long this rank's later work waits, and returns the earlier limit.
    pub fn set_timeout(&self, timeout: Duration) -> Duration {
        self.context.set_timeout(timeout)
    }

    /// As [`Context::replace_timeout`].
    pub fn replace_timeout(&self, timeout: Timeout) -> Timeout {
        self.context.replace_timeout(timeout)
    }

    /// Waits for the work on `stream` and for every member to have done so, checks that they made
    /// the same calls, and leaves.
    pub fn close(self, stream: &Stream) -> Result<()> {
        self.barrier(stream)?;
        self.synchronize(stream)?;
        self.begin_call()?.host.barrier()?;
        self.context.group.close();
        Ok(())
    }

    /// Takes the next place among the team's collective calls.
    pub(super) fn begin_call(&self) -> Result<MutexGuard<'_, Order>> {
        self.check()?;
        match self.order.try_lock() {
            Ok(order) => Ok(order),
            Err(TryLockError::Poisoned(order)) => Ok(order.into_inner()),
            Err(TryLockError::WouldBlock) => Err(self.context.group.fail_concurrent_calls()),
        }
    }

    /// [`Self::begin_call`] for a call that is made on the host. Calls on streams are compared only
    /// with each other, so this checks that every rank has made as many of those.
    pub(super) fn begin_host_call(&self) -> Result<MutexGuard<'_, Order>> {
        let order = self.begin_call()?;
        let calls = order.host.exchange(Signature::new(CallKind::Window), &[order.calls])?;
        if let Some(odd) = calls.iter().position(|&count| count != calls[0]) {
            let side = |rank: usize| {
                (rank, format!("an allocation or a compile after {} calls on streams", calls[rank]))
            };
            self.context.group.fail("window".into(), Cause::mismatch(side(0), side(odd)));
        }
        self.check().map(|()| order)
    }

    /// The address of `rank`'s copy of `slice`, as mapped in this process.
    pub fn peer_address(&self, slice: DeviceSlice, rank: usize) -> Result<u64> {
        let address = self.address_on(slice, rank)?;
        let is_mapped = rank == self.rank() || self.context.group.remote().is_none();
        is_mapped
            .then_some(address)
            .ok_or_else(|| Error::Invalid("a team that spans hosts maps no peer's memory".into()))
    }

    /// Where the team spans hosts, this rank's own address stands for every rank's.
    pub(super) fn address_on(&self, slice: DeviceSlice, rank: usize) -> Result<u64> {
        if rank >= self.size() {
            return Err(Error::Invalid(format!(
                "there is no rank {rank} in a team of {}",
                self.size()
            )));
        }
        let address = self.segments.address_on(self.rank(), slice.addresses(), rank);
        address
            .ok_or_else(|| Error::Invalid("the array is not this team's symmetric memory".into()))
    }
}

impl Drop for DeviceTeam {
    fn drop(&mut self) {
        drop(AbortOnPanic(Arc::downgrade(&self.context.group)));
        if self.context.group.is_inherited() {
            // Its threads were not forked, and cannot be joined.
            std::mem::forget(Arc::clone(&self.runner));
        } else if let Err(error) = self.device.synchronize() {
            // Queued work may need the runner's thread in order to end, so that outlives it.
            self.abort(&error.to_string());
            std::mem::forget(Arc::clone(&self.runner));
        }
        if let Err(error) = self.check() {
            let _ = self.last_error.set(error);
        }
    }
}

/// Fails a team if it is dropped in a panic. What is dropped next may wait for a stream that waits
/// for a peer, which in turn waits for this rank.
struct AbortOnPanic(Weak<Group>);

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if let Some(group) = self.0.upgrade().filter(|_| std::thread::panicking()) {
            group.fail(
                "a call on the device".into(),
                Cause::Died { rank: group.rank(), pid: std::process::id() },
            );
        }
    }
}

fn new_stream(device: &'static dyn Device, runner: &dyn Runner) -> Result<Stream> {
    device.stream().and_then(|stream| runner.prime(&stream).map(|()| stream))
}

fn typed<T: Element>(slice: DeviceSlice) -> Result<DeviceSlice> {
    let error = || Error::Invalid(format!("the array holds {}, not {}", slice.dtype(), T::DTYPE));
    (slice.dtype() == T::DTYPE).then_some(slice).ok_or_else(error)
}
