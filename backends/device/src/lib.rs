//! What the GPU and NPU backends share: loading a vendor's library, streams and allocations, and
//! the description of a one-sided call. Programs use the `symcoll` crate instead.

#![deny(unsafe_code)]

pub mod calls;
mod device;
#[allow(unsafe_code)]
pub mod loader;
#[allow(unsafe_code)]
mod stream;

pub use device::{Allocation, Device, Export, MAX_RANKS, MAX_SEGMENTS, Offers, Operation, Ticket};
pub use stream::{Graph, Health, Inside, Replay, Stream};
