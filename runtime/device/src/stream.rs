//! A queue of work on a device.

use std::sync::{Arc, Mutex};

use symcoll_core::{Result, lock};

use crate::Device;

/// A queue of work on a device. A clone is the same queue.
#[derive(Clone)]
pub struct Stream {
    device: &'static dyn Device,
    raw: usize,
    is_borrowed: bool,
    /// The teams that have put work on it.
    users: Arc<Mutex<Vec<Arc<dyn Health>>>>,
    _owner: Arc<dyn Send + Sync>,
}

/// A team, as a stream that has had its work sees it.
pub trait Health: Send + Sync {
    /// The team's failure, after taking in any that the device has reported.
    fn check(&self) -> Result<()>;

    /// Whether the team has been dropped without having failed.
    fn is_retired(&self) -> bool;
}

impl Stream {
    /// The stream with the vendor's handle `raw`, which dropping `owner` may destroy.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of `device`, or zero for the default one, for as long as this is used.
    pub unsafe fn new(
        device: &'static dyn Device,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self { device, raw, is_borrowed: false, users: Arc::default(), _owner: Arc::new(owner) }
    }

    /// A stream that the program owns, and whose results it reads without asking this library.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub unsafe fn borrowed(device: &'static dyn Device, raw: usize) -> Self {
        // SAFETY: the caller vouches for it.
        Self { is_borrowed: true, ..unsafe { Self::new(device, raw, ()) } }
    }

    /// Whether it came from [`Self::borrowed`].
    pub fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    /// The same stream, whose last clone drops `guard` before it destroys the stream.
    #[doc(hidden)]
    pub fn guarded(self, guard: impl Send + Sync + 'static) -> Self {
        Self { _owner: Arc::new((guard, self._owner)), ..self }
    }

    /// The vendor's handle.
    pub fn raw(&self) -> usize {
        self.raw
    }

    /// Waits for its work, and reports the failure of any team that has had work on it.
    pub fn synchronize(&self) -> Result<()> {
        let drained = self.device.drain(self);
        self.check_users().and(drained)
    }

    /// Records what `enqueue` puts on this stream, instead of running it. Only a GPU can.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut enqueue = Some(enqueue);
        let replay = self
            .device
            .capture(self, &mut || enqueue.take().map_or(Ok(()), |enqueue| enqueue()))?;
        Ok(Graph { replay, users: lock(&self.users).clone() })
    }
}

/// What only the library may do with a stream, as it reaches any address. `symcoll` does not export it.
pub trait StreamInner {
    /// The device that it belongs to.
    fn device(&self) -> &'static dyn Device;

    /// Notes that `team` is putting work on it.
    fn add_user(&self, team: &Arc<dyn Health>);

    /// The failure of any team that has had work on it.
    fn check_users(&self) -> Result<()>;

    /// Makes later work on this stream wait for what `earlier` holds now.
    fn follow(&self, earlier: &Self) -> Result<()>;

    /// Copies to device memory after the stream's work, and waits for that.
    fn upload(&self, target: u64, source: &[u8]) -> Result<()>;

    /// Copies from device memory after the stream's work, and waits for that.
    fn download(&self, target: &mut [u8], source: u64) -> Result<()>;

    /// Zeroes device memory after the stream's work, and waits for that.
    fn zero(&self, target: u64, bytes: usize) -> Result<()>;
}

impl StreamInner for Stream {
    fn device(&self) -> &'static dyn Device {
        self.device
    }

    fn add_user(&self, team: &Arc<dyn Health>) {
        let mut users = lock(&self.users);
        if !users.iter().any(|user| Arc::ptr_eq(user, team)) {
            users.retain(|user| !user.is_retired());
            users.push(Arc::clone(team));
        }
    }

    fn check_users(&self) -> Result<()> {
        lock(&self.users).iter().try_for_each(|team| team.check())
    }

    fn follow(&self, earlier: &Self) -> Result<()> {
        if self.raw == earlier.raw { Ok(()) } else { self.device.order(earlier, self) }
    }

    fn upload(&self, target: u64, source: &[u8]) -> Result<()> {
        in_turn(self, source.len(), || self.device.upload(target, source, self))
    }

    fn download(&self, target: &mut [u8], source: u64) -> Result<()> {
        in_turn(self, target.len(), || self.device.download(target, source, self))
    }

    fn zero(&self, target: u64, bytes: usize) -> Result<()> {
        in_turn(self, bytes, || self.device.zero(target, bytes, self))
    }
}

/// A copy may hold the driver while it waits, and so keep a peer's thread from launching what
/// the stream is waiting for. So the stream is drained first.
fn in_turn(stream: &Stream, bytes: usize, copy: impl FnOnce() -> Result<()>) -> Result<()> {
    stream.device.drain(stream).and_then(|()| if bytes == 0 { Ok(()) } else { copy() })
}

/// Puts captured work on a stream.
pub type Replay = Box<dyn Fn(&Stream) -> Result<()> + Send + Sync>;

/// Captured work.
pub struct Graph {
    replay: Replay,
    /// The teams whose work it may hold.
    users: Vec<Arc<dyn Health>>,
}

impl Graph {
    /// Puts the work on `stream`, unless one of its teams has failed.
    ///
    /// # Safety
    ///
    /// The teams and arrays that it uses must live until it is done, and it must not run at the same
    /// time as those teams' other collectives.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.users.iter().for_each(|team| stream.add_user(team));
        stream.check_users().and_then(|()| (self.replay)(stream))
    }
}
