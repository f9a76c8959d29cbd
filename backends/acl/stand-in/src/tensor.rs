//! Tensors, of which only contiguous ones of one dimension are imitated.

use std::ffi::c_int;

use crate::address_space::Span;
use crate::arithmetic::Type;
use crate::call::{Result, call, call_always, invalid, require};
use crate::device::Device;
use crate::registry::{Handle, Registry};

const FORMAT_ND: c_int = 2;

pub static TENSORS: Registry<Tensor> = Registry::new("tensor");

#[derive(Clone, Copy)]
pub struct Tensor {
    pub element: Type,
    pub count: usize,
    address: usize,
}

impl Tensor {
    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(self.element.bytes())
    }

    pub fn span(&self, device: Device) -> Result<Span> {
        Span::local(device, self.address, self.bytes(), self.element.bytes())
    }
}

#[unsafe(no_mangle)]
extern "C" fn aclCreateTensor(
    shape: Option<&i64>,
    dimensions: u64,
    element: c_int,
    stride: Option<&i64>,
    offset: i64,
    format: c_int,
    storage_shape: Option<&i64>,
    storage_dimensions: u64,
    data: usize,
) -> Handle {
    let mut handle = 0;
    call("aclCreateTensor", || {
        require!(dimensions == 1 && storage_dimensions == 1, "the stand-in has only 1-D tensors");
        require!(stride.is_none_or(|&stride| stride == 1), "the stand-in has no stride but 1");
        require!(format == FORMAT_ND, "the format must be ND");
        let (&count, &stored) =
            shape.zip(storage_shape).ok_or_else(|| invalid!("a shape is null"))?;
        let fits = count > 0 && offset >= 0 && offset.saturating_add(count) <= stored;
        require!(fits, "{count} elements from {offset} are not a part of the {stored} stored");
        let element = Type::from_code(element)?;
        let address = data.saturating_add((offset as usize).saturating_mul(element.bytes()));
        handle = TENSORS.insert(Tensor { element, count: count as usize, address });
        Ok(())
    });
    handle
}

#[unsafe(no_mangle)]
extern "C" fn aclDestroyTensor(tensor: Handle) -> c_int {
    call_always("aclDestroyTensor", || TENSORS.remove(tensor).map(drop))
}
