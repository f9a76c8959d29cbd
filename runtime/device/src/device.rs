//! A device and its memory, whoever made it.

use std::any::Any;

use symcoll_core::{Error, Result};

use crate::{Replay, Stream};

/// The most ranks in a team of devices.
pub const MAX_RANKS: usize = 16;

/// The most segments in a team's heap.
pub const MAX_SEGMENTS: usize = 255;

/// A rank's input and output in a collective, as each rank has them mapped.
pub type Descriptors = [[u64; MAX_RANKS]; 2];

/// What lets another process map an allocation.
pub type IpcHandle = [u8; 64];

/// An allocation as its owner describes it to other processes.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Export {
    /// From [`Device::share`].
    pub ticket: IpcHandle,
    /// The [`Device::id`] of the device that holds it.
    pub device: u64,
    /// Its size.
    pub bytes: usize,
}

/// One device, as this process sees it. It stays open for as long as the process lives.
///
/// Its runtime checks device addresses, and a [`Stream`] that it is given is one of its own.
pub trait Device: Any + Send + Sync {
    /// Its number in this process.
    fn ordinal(&self) -> usize;

    /// What tells it from the host's other devices, whatever ordinal it has in each process.
    fn id(&self) -> u64;

    /// The model.
    fn name(&self) -> &str;

    /// What this process is called by one that shares memory with it.
    fn importer(&self) -> Result<u64> {
        Ok(0)
    }

    /// Uninitialised memory.
    fn allocate(&'static self, bytes: usize) -> Result<Allocation>;

    /// Uninitialised memory that other devices can reach, and `importers` can map. Its size is a
    /// multiple of 2 MiB.
    fn share(&'static self, bytes: usize, importers: &[u64]) -> Result<(Allocation, IpcHandle)>;

    /// Maps what another process shared.
    fn import(&'static self, export: &Export) -> Result<Allocation>;

    /// Lets this device reach the memory that this process has mapped on the one with the id `peer`.
    fn enable_access(&self, peer: u64) -> Result<()>;

    /// Waits for all of this process's work on the device.
    fn synchronize(&self) -> Result<()>;

    /// A stream that does not wait for the default one.
    fn stream(&'static self) -> Result<Stream>;

    /// Waits for the work on `stream`.
    fn drain(&self, stream: &Stream) -> Result<()>;

    /// Whether the work on `stream` is done.
    fn is_idle(&self, stream: &Stream) -> Result<bool>;

    /// Makes later work on `later` wait for what `earlier` holds now.
    fn order(&'static self, earlier: &Stream, later: &Stream) -> Result<()>;

    /// Copies to the device through `stream`, which is idle, and waits for that.
    fn upload(&self, target: u64, source: &[u8], stream: &Stream) -> Result<()>;

    /// Copies from the device, likewise.
    fn download(&self, target: &mut [u8], source: u64, stream: &Stream) -> Result<()>;

    /// Zeroes device memory, likewise.
    fn zero(&self, target: u64, bytes: usize, stream: &Stream) -> Result<()>;

    /// Adds the amount to an allocation's error, if it was for want of memory.
    fn lacking(&self, bytes: usize, error: Error) -> Error {
        let Error::Exhausted(cause) = error else { return error };
        Error::Exhausted(format!("device {} lacks {bytes} bytes: {cause}", self.ordinal()))
    }

    /// Whether what is put on `stream` is being recorded.
    fn is_capturing(&self, _: &Stream) -> Result<bool> {
        Ok(false)
    }

    /// Records what `enqueue` puts on `stream`, instead of running it.
    fn capture(
        &'static self,
        _: &Stream,
        _enqueue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Replay> {
        Err(Error::Device(format!("work on {} cannot be captured in a graph", self.name())))
    }
}

/// Device memory: this process's own, or another's mapped here. Freeing it may wait for the device.
pub struct Allocation {
    address: u64,
    _owner: Box<dyn Send + Sync>,
}

impl Allocation {
    /// The memory at `address`, which dropping `owner` frees.
    pub fn new(address: u64, owner: impl Send + Sync + 'static) -> Self {
        Self { address, _owner: Box::new(owner) }
    }

    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

/// A family of calls, and who carries it out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// Which calls.
    pub name: String,
    /// Whether the device does it alone. If not, a host thread does, while the stream waits.
    pub is_native: bool,
}
