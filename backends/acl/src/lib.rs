//! The Ascend backend of symcoll. It has no kernels: every call becomes copies, value waits and
//! the vendor's operators on the caller's stream, and a host thread does what those cannot.
//!
//! The vendor's libraries are loaded at run time, so building needs no SDK. Programs use the
//! `symcoll` crate instead.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
pub mod api;
#[allow(unsafe_code)]
mod device;
mod executor;
mod host_copier;
mod member;
#[allow(unsafe_code)]
mod npu;
mod one_sided;
#[allow(unsafe_code)]
mod operators;
mod probe;
mod proxy;
mod proxy_operations;
#[allow(unsafe_code)]
mod queue;
mod reducer;
mod staging;
mod stream_progress;

pub use executor::{Collective, NpuExecutor};
pub use host_copier::Exclusively;
pub use member::Member;
pub use npu::Npu;
pub use staging::{CHUNK, STAGING};
