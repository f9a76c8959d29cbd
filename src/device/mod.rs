//! Teams of GPUs or NPUs, with the feature `hip`, `cuda` or `acl`.
//!
//! Every call puts work on a stream and returns at once, unless the team spans hosts. Errors in that work, such as a dead peer,
//! release its stream and come from [`DeviceTeam::synchronize`] or from the next call.
//!
//! ```no_run
//! use symcoll::device::{Backend, DeviceTeam};
//! use symcoll::{DType, Op};
//!
//! let world = symcoll::init()?;
//! let backend: Backend = "hip".parse()?;
//! let team = DeviceTeam::new(&world, backend, world.rank() % backend.devices()?)?;
//! let (stream, gradients) = (team.stream()?, team.symmetric(DType::BF16, 1 << 20)?);
//! team.allreduce_in_place(gradients.all(), Op::Avg, &stream)?;
//! team.synchronize(&stream)?;
//! # Ok::<(), symcoll::Error>(())
//! ```

#[allow(unsafe_code)]
mod array;
mod backend;
mod collective;
#[cfg(any(feature = "hip", feature = "cuda"))]
mod gpu;
mod heap;
#[cfg(feature = "acl")]
mod npu;
mod one_sided;
mod relay;
mod runner;
mod team;

pub use array::{DeviceArray, DeviceSlice, Number};
pub use backend::Backend;
pub use one_sided::{At, DeviceOperand, Quantifier, Query};
pub use symcoll_core::Update;
pub use symcoll_device::{Graph, Operation, Stream};
#[cfg(any(feature = "hip", feature = "cuda"))]
pub use symcoll_gpu::{Kernel, Module, layout::Context as KernelContext};
pub use team::DeviceTeam;
