//! The vendor's element-wise operators, for what a reducing copy cannot do.

use std::ffi::c_int;
use std::ptr::null_mut;

use symcoll_core::{DType, Result};
use symcoll_device::loader::{Function, Handle, at};
use symcoll_device::{Allocation, Device, call};

use crate::Npu;
use crate::api::*;
use crate::queue::Queue;

/// Elements in this rank's memory, which start on a cache line and have 32 spare bytes after them.
#[derive(Clone, Copy)]
pub(crate) struct Vector {
    pub address: u64,
    pub dtype: DType,
    pub count: usize,
}

/// An in-place operator on a target. Its source has the same length, or one element.
#[derive(Clone, Copy)]
pub(crate) enum Operator {
    /// The target becomes the source, in its own type.
    Cast,
    Multiply,
    /// Integers truncate.
    Divide,
    And,
    Or,
    Xor,
}

/// The runtime's name for a type that is reduced on the device.
pub(crate) fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => ACL_FLOAT16,
        DType::BF16 => ACL_BF16,
        DType::I32 => ACL_INT32,
        _ => ACL_FLOAT,
    }
}

/// The operators' temporary memory. It grows by adding a block, as queued work may be using the old
/// ones.
pub(crate) struct Workspace {
    npu: &'static Npu,
    blocks: Vec<Allocation>,
    bytes: u64,
}

impl Workspace {
    pub fn new(npu: &'static Npu) -> Self {
        Self { npu, blocks: Vec::new(), bytes: 0 }
    }

    pub fn run(
        &mut self,
        queue: &Queue,
        operator: Operator,
        target: Vector,
        source: Vector,
    ) -> Result<()> {
        let (api, all) = (queue.api, &queue.api.operators);
        let tensors = [Tensor::new(api, target)?, Tensor::new(api, source)?];
        let ([into, from], mut bytes, mut plan) =
            (tensors.each_ref().map(|tensor| tensor.handle), 0, null_mut());
        // SAFETY: the tensors are live, and each call fills one size and one handle.
        let launch = unsafe {
            let mut binary =
                |prepare: Function<unsafe extern "C" fn(_, _, *mut u64, *mut Handle) -> _>| {
                    call!(api, prepare, into, from, &mut bytes, &mut plan)
                };
            match operator {
                Operator::Multiply => binary(all.plan_multiply).map(|()| all.multiply),
                Operator::And => binary(all.plan_and).map(|()| all.and),
                Operator::Or => binary(all.plan_or).map(|()| all.or),
                Operator::Xor => binary(all.plan_xor).map(|()| all.xor),
                Operator::Cast => {
                    let dtype = data_type(target.dtype);
                    call!(api, all.plan_cast, from, dtype, into, &mut bytes, &mut plan)
                        .map(|()| all.cast)
                }
                Operator::Divide => {
                    let truncates = target.dtype.is_integer().into();
                    call!(api, all.plan_divide, into, from, truncates, &mut bytes, &mut plan)
                        .map(|()| all.divide)
                }
            }
        }?;
        // SAFETY: the plan is used once, with the room that it asked for, or else destroyed.
        unsafe {
            let room = self.reserve(bytes).inspect_err(|_| {
                // Only a launch frees a plan, unless it has been marked repeatable.
                let _ = call!(api, api.tensors.make_repeatable, plan)
                    .and_then(|()| call!(api, api.tensors.destroy_plan, plan));
            })?;
            call!(api, launch, room, bytes, plan, queue.stream)
        }
    }

    fn reserve(&mut self, bytes: u64) -> Result<Handle> {
        if bytes > self.bytes {
            self.blocks.push(self.npu.allocate(bytes.next_power_of_two() as usize)?);
            self.bytes = bytes.next_power_of_two();
        }
        Ok(self.blocks.last().filter(|_| bytes > 0).map_or(null_mut(), |block| at(block.address())))
    }
}

/// A description of a [`Vector`], which is needed only until its operator is on the stream.
struct Tensor<'a> {
    api: &'a Api,
    handle: Handle,
}

impl<'a> Tensor<'a> {
    fn new(api: &'a Api, Vector { address, dtype, count }: Vector) -> Result<Self> {
        let (create, kind, data) = (api.tensors.create, data_type(dtype), at(address));
        let (shape, stride) = (&(count as i64), &1);
        // SAFETY: each list has the one entry stated, and is copied.
        let handle =
            unsafe { (create.call)(shape, 1, kind, stride, 0, ACL_FORMAT_ND, shape, 1, data) };
        api.check(create.name, handle.is_null().into()).map(|()| Self { api, handle })
    }
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        // SAFETY: it is live, and not used again.
        let _ = unsafe { call!(self.api, self.api.tensors.destroy, self.handle) };
    }
}
