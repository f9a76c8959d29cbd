//! The first and the last step of a reduction whose partial results travel between hosts.

#[cfg(target_arch = "x86_64")]
use fearless_simd::Simd;
use symcoll_core::{DType, Op, Scalar, with_type};

use crate::lanes::{Accumulator, Lane, map};
use crate::mean::Averaged;
use crate::pass::at_level;
use crate::{Processor, float_mode};

/// Runs `$body` with `$T` as the lane of an integer average, or else `$otherwise`.
macro_rules! if_averaged {
    ($dtype:expr, $op:expr, $T:ident => $body:expr, $otherwise:expr) => {
        if $op == Op::Avg && $dtype.is_integer() {
            with_type!($dtype, $T in [
                I8 Averaged<i8>, U8 Averaged<u8>, I16 Averaged<i16>, U16 Averaged<u16>,
                I32 Averaged<i32>, U32 Averaged<u32>, I64 Averaged<i64>, U64 Averaged<u64>
            ] => $body, ())
        } else {
            $otherwise
        }
    };
}

/// Widens `count` elements to the accumulators of `op`, and multiplies them by its factor.
///
/// # Safety
///
/// Both sides must hold `count` elements, of any alignment, and be equal or apart.
pub unsafe fn widen_input(
    processor: Processor,
    (dtype, op): (DType, Op),
    source: *const u8,
    target: *mut u8,
    count: usize,
) {
    #[inline(always)]
    unsafe fn typed<T: Lane>(
        processor: Processor,
        ends: (*const u8, *mut u8, usize),
        scale: impl Fn(T::Wide) -> T::Wide + Copy,
    ) {
        // SAFETY: the caller guarantees the memory.
        at_level!(processor.0, simd => unsafe {
            by_block(ends, #[inline(always)] |block| map(T::widen_all(simd, block), scale))
        })
    }
    let (_mode, ends) = (float_mode::Standard::enter(), (source, target, count));
    // SAFETY: the caller guarantees the memory.
    unsafe {
        if_averaged!(dtype, op, T => typed::<T>(processor, ends, |lane| lane), with_type!(dtype, T => {
            let factor = <T as Lane>::Wide::from_factor(op.factor());
            typed::<T>(processor, ends, #[inline(always)] |lane| lane.times(factor))
        }))
    }
}

/// Narrows `count` accumulators of `op`, after dividing an average by its number of `inputs`.
///
/// # Safety
///
/// As for [`widen_input`].
pub unsafe fn finish(
    processor: Processor,
    (dtype, op): (DType, Op),
    inputs: usize,
    source: *const u8,
    target: *mut u8,
    count: usize,
) {
    unsafe fn typed<T: Lane>(
        processor: Processor,
        ends: (*const u8, *mut u8, usize),
        divisor: Option<usize>,
    ) {
        // SAFETY: the caller guarantees the memory.
        at_level!(processor.0, simd => unsafe {
            by_block(ends, #[inline(always)] |block: [T::Wide; BLOCK]| match divisor {
                Some(divisor) => T::narrow_all(simd, map(block, #[inline(always)] |lane| lane.divided(divisor))),
                None => T::narrow_all(simd, block),
            })
        })
    }
    let (_mode, ends) = (float_mode::Standard::enter(), (source, target, count));
    let divisor = (op == Op::Avg).then_some(inputs);
    // SAFETY: the caller guarantees the memory.
    unsafe {
        if_averaged!(dtype, op, T => typed::<T>(processor, ends, divisor), with_type!(dtype, T => typed::<T>(processor, ends, divisor)))
    }
}

const BLOCK: usize = 32;

#[inline(always)]
unsafe fn by_block<A: bytemuck::Pod, B>(
    (source, target, count): (*const u8, *mut u8, usize),
    convert: impl Fn([A; BLOCK]) -> [B; BLOCK],
) {
    let (source, target, whole) =
        (source.cast::<[A; BLOCK]>(), target.cast::<[B; BLOCK]>(), count / BLOCK);
    let mut last = [A::zeroed(); BLOCK];
    // SAFETY: the caller guarantees `count` elements, and the last block goes through the stack.
    unsafe {
        for block in 0..whole {
            target.add(block).write_unaligned(convert(source.add(block).read_unaligned()));
        }
        source
            .add(whole)
            .cast::<u8>()
            .copy_to((&raw mut last).cast(), count % BLOCK * size_of::<A>());
        let last = convert(last);
        last.as_ptr()
            .cast::<u8>()
            .copy_to(target.add(whole).cast(), count % BLOCK * size_of::<B>());
    }
}
