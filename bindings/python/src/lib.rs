//! The native half of the Python package. `symcoll/_native.pyi` describes it, and users see only
//! the classes that wrap it.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod allocation;
mod collective;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod dlpack;
mod errors;
mod kind;
#[allow(unsafe_code)]
mod method;
mod one_sided;
mod request;
mod team;
#[allow(unsafe_code)]
mod view;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `symcoll` command. `this` is the command line with which it can start itself again.
#[pyfunction]
fn main(py: Python, this: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| symcoll_cli::main(&this, arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        allocation::Memory,
        device::DeviceView,
        main,
        method::method,
        one_sided::{atomic, query, signal, transfer, wait_until},
        request::Request,
        team::{Team, join, new_job_id},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
