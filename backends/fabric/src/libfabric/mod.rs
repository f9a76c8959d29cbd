//! libfabric, loaded at run time. Everything from 1.17 on has this interface.

pub mod abi;
mod endpoint;
mod library;
mod provider;

pub(crate) use endpoint::{Endpoint, Event};
