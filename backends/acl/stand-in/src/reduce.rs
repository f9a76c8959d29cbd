//! The copy engine's reduction.

use std::ffi::c_int;

use crate::address_space::Span;
use crate::arithmetic::{Operation, Type, combine};
use crate::call::{call, invalid, require};
use crate::registry::Handle;
use crate::stream::Stream;

const MOST_BYTES: usize = 4 << 30;

#[unsafe(no_mangle)]
extern "C" fn aclrtReduceAsync(
    target: usize,
    source: usize,
    bytes: usize,
    kind: c_int,
    element: c_int,
    stream: Handle,
    reserved: usize,
) -> c_int {
    call("aclrtReduceAsync", || {
        let Stream { device, queue } = Stream::get(stream)?;
        require!(reserved == 0, "the reserved argument must be null");
        let operation = match kind {
            10 => Operation::Sum,
            11 => Operation::Max,
            12 => Operation::Min,
            _ => return Err(invalid!("{kind} is not a sum, maximum or minimum")),
        };
        let element = Type::from_code(element)?;
        require!(bytes.is_multiple_of(element.bytes()), "{bytes} bytes split an {element:?}");
        require!(bytes <= MOST_BYTES, "{bytes} bytes are more than 4 GiB");
        let target = Span::local(device, target, bytes, element.bytes())?;
        let source = Span::local(device, source, bytes, element.bytes())?;
        require!(!target.overlaps(&source), "the source and destination overlap");
        queue.submit(move || combine(operation, element, &target, &source));
        Ok(())
    })
}
