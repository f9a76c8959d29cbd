//! Teams of GPUs, with the feature `hip` or `cuda`.
//!
//! Every call puts work on a stream and returns at once. Errors in that work, such as a dead peer,
//! end its kernels and come from [`DeviceTeam::synchronize`] or from the next call.
//!
//! ```no_run
//! use symcoll::device::{Backend, DeviceTeam};
//! use symcoll::{DType, Op};
//!
//! let world = symcoll::init()?;
//! let team = DeviceTeam::new(&world, Backend::Hip, world.rank() % Backend::Hip.devices()?)?;
//! let (stream, gradients) = (team.stream()?, team.symmetric(DType::BF16, 1 << 20)?);
//! team.allreduce_in_place(gradients.all(), Op::Avg, &stream)?;
//! team.synchronize(&stream)?;
//! # Ok::<(), symcoll::Error>(())
//! ```

#[allow(unsafe_code)]
mod array;
mod collective;
mod heap;
#[allow(unsafe_code)]
mod launch;
mod one_sided;
mod team;
mod watchdog;

pub use array::{DeviceArray, DeviceSlice, Number};
pub use one_sided::{At, DeviceOperand, Quantifier, Query};
pub use symcoll_core::Update;
pub use symcoll_gpu::layout::Context as KernelContext;
pub use symcoll_gpu::{Graph, Kernel, Module, Stream};
pub use team::{Backend, DeviceTeam};
