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

    /// The device that it belongs to.
    pub fn device(&self) -> &'static dyn Device {
        self.device
    }

    /// Waits for its work.
    pub fn synchronize(&self) -> Result<()> {
        self.device.drain(self)
    }

    /// Makes later work on this stream wait for what `earlier` holds now.
    pub fn follow(&self, earlier: &Self) -> Result<()> {
        if self.raw == earlier.raw { Ok(()) } else { self.device.order(earlier, self) }
    }

    /// Copies to device memory after the stream's work, and waits for that.
    pub fn upload(&self, target: u64, source: &[u8]) -> Result<()> {
        self.in_turn(source.len(), || self.device.upload(target, source, self))
    }

    /// Copies from device memory after the stream's work, and waits for that.
    pub fn download(&self, target: &mut [u8], source: u64) -> Result<()> {
        self.in_turn(target.len(), || self.device.download(target, source, self))
    }

    /// Zeroes device memory after the stream's work, and waits for that.
    pub fn zero(&self, target: u64, bytes: usize) -> Result<()> {
        self.in_turn(bytes, || self.device.zero(target, bytes, self))
    }

    /// Records what `enqueue` puts on this stream, instead of running it. Only a GPU can.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut enqueue = Some(enqueue);
        self.device.capture(self, &mut || enqueue.take().map_or(Ok(()), |enqueue| enqueue()))
    }

    /// A copy may hold the driver while it waits, and so keep a peer's thread from launching what
    /// the stream is waiting for. So the stream is drained first.
    fn in_turn(&self, bytes: usize, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        self.synchronize().and_then(|()| if bytes == 0 { Ok(()) } else { copy() })
    }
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
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.0(stream)
    }
}
