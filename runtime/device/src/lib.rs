//! What the GPU and NPU backends share: loading a vendor's library, streams and allocations, and
//! the description of a one-sided call. Programs use the `symcoll` crate instead.

#![deny(unsafe_code)]

pub mod calls;
mod device;
#[allow(unsafe_code)]
pub mod loader;
#[allow(unsafe_code)]
mod stream;

pub use device::{
    Allocation, Descriptors, Device, Export, IpcHandle, MAX_RANKS, MAX_SEGMENTS, Operation,
};
pub use stream::{Graph, Health, Replay, Stream, StreamInner};
