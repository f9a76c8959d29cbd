//! The native half of the Python package. `symcoll/_native.pyi` describes it, and users see only
//! the classes that wrap it.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod allocation;
mod collective;
#[allow(unsafe_code)]
mod dlpack;
mod errors;
#[allow(unsafe_code)]
mod gpu;
mod one_sided;
mod request;
mod team;
#[allow(unsafe_code)]
mod view;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs `$body` with `$T` as the Rust type of a [`symcoll::DType`], or else `$otherwise`.
macro_rules! with_type {
    ($dtype:expr, $T:ident in scalars => $body:expr, $otherwise:expr) => {
        with_type!($dtype, $T in [I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F32 f32, F64 f64] => $body, $otherwise)
    };
    ($dtype:expr, $T:ident in signals => $body:expr, $otherwise:expr) => {
        with_type!($dtype, $T in [I32 i32, U32 u32, I64 i64, U64 u64] => $body, $otherwise)
    };
    ($dtype:expr, $T:ident in [$($variant:ident $type:ty),*] => $body:expr, $otherwise:expr) => {
        match $dtype {
            $(symcoll::DType::$variant => {
                type $T = $type;
                $body
            })*
            _ => $otherwise,
        }
    };
}
pub(crate) use with_type;

/// Runs the `symcoll` command. `this` starts it again.
#[pyfunction]
fn main(py: Python, this: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| symcoll_cli::main(&this, arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        allocation::Memory,
        gpu::{DeviceMemory, gpu_get, gpu_put, gpu_wait_until},
        main,
        one_sided::{atomic, query, signal, transfer, wait_until},
        request::Request,
        team::{Team, join, new_job_id},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
