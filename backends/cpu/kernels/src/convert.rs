//! The two ends of a reduction, for one whose partial results travel between hosts.

#[cfg(target_arch = "x86_64")]
use fearless_simd::Simd;
use symcoll_core::{DType, Scalar, with_type};

use crate::lanes::{Accumulator, Lane, map};
use crate::pass::at_level;
use crate::{Processor, float_mode};

/// Widens `count` elements to their accumulators, and multiplies them by `factor`.
///
/// # Safety
///
/// Both sides must hold `count` elements, of any alignment, and be equal or apart.
pub unsafe fn admit(
    processor: Processor,
    dtype: DType,
    factor: f64,
    source: *const u8,
    target: *mut u8,
    count: usize,
) {
    let _mode = float_mode::Standard::enter();
    with_type!(dtype, T => {
        let factor = <T as Lane>::Wide::from_factor(factor);
        // SAFETY: the caller vouches for the memory.
        at_level!(processor.0, simd => unsafe {
            by_block(source, target, count, #[inline(always)] |block| map(T::widen_all(simd, block), #[inline(always)] |lane| lane.times(factor)))
        })
    })
}

/// Divides `count` accumulators by `divisor`, and narrows them.
///
/// # Safety
///
/// As for [`admit`].
pub unsafe fn finish(
    processor: Processor,
    dtype: DType,
    divisor: usize,
    source: *const u8,
    target: *mut u8,
    count: usize,
) {
    let _mode = float_mode::Standard::enter();
    // SAFETY: the caller vouches for the memory.
    with_type!(dtype, T => at_level!(processor.0, simd => unsafe {
        by_block(source, target, count, #[inline(always)] |block: [<T as Lane>::Wide; BLOCK]| {
            T::narrow_all(simd, if divisor == 1 { block } else { map(block, #[inline(always)] |lane| lane.divided(divisor)) })
        })
    }))
}

const BLOCK: usize = 32;

#[inline(always)]
unsafe fn by_block<A: bytemuck::Pod, B>(
    source: *const u8,
    target: *mut u8,
    count: usize,
    convert: impl Fn([A; BLOCK]) -> [B; BLOCK],
) {
    let (source, target, whole) =
        (source.cast::<[A; BLOCK]>(), target.cast::<[B; BLOCK]>(), count / BLOCK);
    let mut last = [A::zeroed(); BLOCK];
    // SAFETY: the caller vouches for `count` elements, and the last block goes through the stack.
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
