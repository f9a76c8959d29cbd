//! The CPU backend of symcoll: ranks on one Linux host, which map each other's memory.
//!
//! A [`Job`] is one rank's share of the host, a [`Group`] its share of a team, and an [`Engine`]
//! runs that team's collectives. Programs use the `symcoll` crate instead.

#![deny(unsafe_code)]

mod control;
mod engine;
mod executor;
mod group;
mod job;
#[allow(unsafe_code)]
mod keeper;
mod manners;
#[allow(unsafe_code)]
mod memory;
mod one_sided;
mod pipes;
mod protocol;
mod shrink;
mod sync;
mod vigil;
mod waiting;

pub mod host;

pub use engine::Engine;
pub use executor::Executor;
pub use group::{Group, Site};
pub use job::Job;
pub use memory::{Block, Exclusive, Reservation};
pub use pipes::SharedPipes;
pub use symcoll_kernels::{Kernel, Processor};
pub use vigil::Vigil;
