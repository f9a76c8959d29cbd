//! The C interface of symcoll, and OpenSHMEM on top of it. cbindgen generates headers from the items
//! with C names, and from their comments. The functions convert their arguments and call [`symcoll::raw`].
//!
//! Every unsafe function here has the same contract, to which "the C contract" refers: a pointer is
//! valid for as many elements as the call names, a stream belongs to the team's device, and a handle
//! or an allocation is not freed while a call uses it.

#![allow(non_camel_case_types)]

mod allocations;
mod collectives;
mod device;
mod enums;
mod memory;
mod messages;
mod one_sided;
mod shmem;
mod status;
mod team;
mod waits;
