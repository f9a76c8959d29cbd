//! The C interface of symcoll, and OpenSHMEM on top of it. cbindgen turns the items with C names,
//! and their comments, into headers.
//!
//! One contract covers every unsafe function here, and "the caller vouches" refers to it: a pointer
//! is valid for as many elements as the call names, and a handle or an allocation is not freed while
//! another thread uses it.

#![allow(non_camel_case_types)]

mod collectives;
mod device;
mod enums;
mod memory;
mod messages;
mod one_sided;
mod registry;
mod shmem;
mod status;
mod team;
mod waits;
