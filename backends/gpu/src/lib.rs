//! The GPU backend of symcoll: one kernel source and one backend, over HIP or CUDA.
//!
//! The vendor's libraries are loaded at run time, so building needs no SDK. Programs use the
//! `symcoll` crate instead.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
pub mod compiler;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
pub mod driver;
#[allow(unsafe_code)]
mod gpu;
pub mod layout;
mod recorder;
#[allow(unsafe_code)]
mod resources;

pub use driver::Vendor;
pub use gpu::Gpu;
pub use recorder::Recorder;
pub use resources::{HostStatus, Kernel, Module};
