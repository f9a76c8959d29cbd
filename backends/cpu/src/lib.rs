//! The CPU backend of symcoll: the ranks of a host map each other's memory. Programs use the
//! `symcoll` crate instead.
//!
//! [`Cpu`] has the one-sided primitives. An [`Engine`] runs a team's collectives, with each inbox
//! in its sender's memory: a put to any number of ranks is one copy, and a signal is one store.

#![deny(unsafe_code)]

mod engine;
mod executor;
mod fifos;
#[allow(unsafe_code)]
mod memory;
mod one_sided;
mod pending;
mod protocol;
#[allow(unsafe_code)]
mod reduce_copy;
mod remote;

pub use engine::Engine;
pub use fifos::SharedFifos;
pub use memory::team_bytes;
pub use one_sided::Cpu;

/// The loom tests put their own atomics in place of these.
use std::sync::atomic as sync;
