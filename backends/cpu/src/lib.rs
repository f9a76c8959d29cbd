//! The CPU backend of symcoll: ranks on one Linux host, which map each other's memory.
//!
//! A [`Job`] is one rank's share of the host, a [`Group`] its share of a team, and an [`Engine`]
//! runs that team's collectives. A *seat* is a member's place among those of the team that are on
//! this host, which is its rank unless the team spans hosts. Programs use the `symcoll` crate instead.

#![deny(unsafe_code)]

mod abroad;
mod blame;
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
mod stragglers;
mod sync;
mod vigil;
mod waiting;

pub mod host;

pub use abroad::{Abroad, Address, Change, Network, Placement, Standing, Survivors};
pub use control::Member;
pub use engine::Engine;
pub use executor::Executor;
pub use group::{ExclusiveCall, Group, Site};
pub use job::{Bell, Job};
pub use memory::{
    Block, Exclusive, Overlay, Reservation, Unforked, Workbench, fork_generation, watch_forks,
};
pub use pipes::SharedPipes;
pub use symcoll_kernels::{Kernel, Processor};
pub use vigil::Vigil;
