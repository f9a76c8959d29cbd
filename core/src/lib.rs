//! What every part of symcoll shares: element types, operators, errors, settings, topology, and the
//! traits of the one-sided primitives. Programs use the `symcoll` crate instead.

#![forbid(unsafe_code)]

mod condition;
mod element;
mod element_type;
mod error;
mod fifos;
mod one_sided;
mod op;
mod scalar;
mod settings;
mod signature;
mod timeout;

pub mod executor;
pub mod limits;
pub mod log;
pub mod reference;
pub mod topology;

pub use condition::{Cmp, Condition, Operand, Unmet};
pub use element::{DType, Element, F8E4M3, F8E5M2, Minifloat};
pub use element_type::ElementType;
pub use error::{Cause, Error, Failure, Halted, RankList, Result};
pub use fifos::{Fifos, RendezvousHandle};
pub use half::{bf16, f16};
pub use one_sided::{OneSided, Remote, Scope, Signal, Update};
pub use op::{Op, OpKind};
pub use scalar::{Atomic, Bitwise, Scalar};
pub use settings::{
    Algorithm, DeviceErrors, Settings, Simd, Transport, parse_duration, parse_size,
};
pub use signature::{CallKind, Signature};
pub use timeout::Timeout;

/// `count` zeroed elements of ordinary memory. Unlike `vec!`, it does not abort if there is none.
pub fn zeroed<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| {
        let bytes = count.saturating_mul(size_of::<T>());
        Error::Exhausted(format!("cannot allocate {bytes} bytes of ordinary memory"))
    })
}

/// A copy of `elements`, allocated as by [`zeroed`].
pub fn copied<T: bytemuck::Pod>(elements: &[T]) -> Result<Vec<T>> {
    let mut copy = zeroed(elements.len())?;
    copy.copy_from_slice(elements);
    Ok(copy)
}

/// Locks `mutex`, even after a panic: the team has failed by then, and says so itself.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Starts one of the library's own threads.
pub fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<std::thread::JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(format!("symcoll-{name}")).spawn(work);
    thread.map_err(|error| Error::Exhausted(format!("cannot start 1 more thread: {error}")))
}

/// [`spawn`] for a thread that runs none of the program's code, nor its signal handlers.
pub fn spawn_quietly(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<std::thread::JoinHandle<()>> {
    spawn(name, || {
        let _ = nix::sys::signal::SigSet::all().thread_block();
        work();
    })
}
