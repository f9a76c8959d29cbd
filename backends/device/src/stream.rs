//! A queue of work on a device.

use std::sync::Arc;

use symcoll_core::Result;

use crate::Device;

/// A queue of work on a device. A clone is the same queue.
#[derive(Clone)]
pub struct Stream {
    device: &'static dyn Device,
    raw: usize,
    _owner: Arc<dyn Send + Sync>,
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
        Self { device, raw, _owner: Arc::new(owner) }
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

    /// Waits for its work.
    pub fn synchronize(&self) -> Result<()> {
        self.device.drain(self)
    }

    /// Records what `enqueue` puts on this stream, instead of running it. Only a GPU can.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut enqueue = Some(enqueue);
        self.device.capture(self, &mut || enqueue.take().map_or(Ok(()), |enqueue| enqueue()))
    }
}

/// What only the library may do with a stream, as it reaches any address. `symcoll` does not export it.
pub trait Inside {
    /// The device that it belongs to.
    fn device(&self) -> &'static dyn Device;

    /// Makes later work on this stream wait for what `earlier` holds now.
    fn follow(&self, earlier: &Self) -> Result<()>;

    /// Copies to device memory after the stream's work, and waits for that.
    fn upload(&self, target: u64, source: &[u8]) -> Result<()>;

    /// Copies from device memory after the stream's work, and waits for that.
    fn download(&self, target: &mut [u8], source: u64) -> Result<()>;

    /// Zeroes device memory after the stream's work, and waits for that.
    fn zero(&self, target: u64, bytes: usize) -> Result<()>;
}

impl Inside for Stream {
    fn device(&self) -> &'static dyn Device {
        self.device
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
    stream.synchronize().and_then(|()| if bytes == 0 { Ok(()) } else { copy() })
}

/// Puts captured work on a stream.
pub type Replay = Box<dyn Fn(&Stream) -> Result<()> + Send + Sync>;

/// Captured work.
pub struct Graph(Replay);

impl From<Replay> for Graph {
    fn from(replay: Replay) -> Self {
        Self(replay)
    }
}

impl Graph {
    /// Puts the work on `stream`.
    ///
    /// # Safety
    ///
    /// The teams and arrays that it uses must live until it is done, and it must not run at the same
    /// time as those teams' other collectives.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.0(stream)
    }
}
