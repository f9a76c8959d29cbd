//! What send and receive need of a backend: FIFOs between ranks.

use crate::{Cause, Halted};

/// Where a receiver finds a sender's buffer, to read it in place.
pub type RendezvousHandle = std::num::NonZeroU64;

/// One bounded byte stream from each rank to each rank, itself included. Nothing here blocks.
///
/// Every write starts on a multiple of [`LINE`](crate::executor::LINE) and is padded to one, and
/// reads match, so a write of up to a line is never split.
pub trait Fifos {
    /// Appends as much of `bytes` as fits to the stream to `peer`, and returns how much that is.
    fn write(&mut self, peer: usize, bytes: &[u8]) -> usize;

    /// Lets `peer` see what has been written.
    fn flush(&mut self, peer: usize);

    /// Whether `peer` has released everything written to it.
    fn drained(&mut self, peer: usize) -> bool;

    /// Takes what has arrived from `peer`, up to the size of `bytes`, and returns how much that is.
    fn read(&mut self, peer: usize, bytes: &mut [u8]) -> usize;

    /// Lets `peer` reuse the space of what has been read.
    fn release(&mut self, peer: usize);

    /// A handle on `bytes` for `peer`, if it can map them and they are too many to be worth
    /// streaming.
    fn rendezvous(&self, peer: usize, bytes: &[u8]) -> Option<RendezvousHandle>;

    /// Copies the bytes behind a handle from `peer`.
    fn read_rendezvous(
        &mut self,
        peer: usize,
        handle: RendezvousHandle,
        bytes: &mut [u8],
    ) -> Result<(), Halted>;

    /// Fails the team.
    fn fail(&mut self, cause: Cause) -> Halted;
}
