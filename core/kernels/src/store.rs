//! Stores, through the cache or past it.

use bytemuck::Pod;
use fearless_simd::Simd;
use symcoll_core::executor::LINE;

use crate::Target;

/// Writes `block` at `offset`. Only whole, aligned cache lines can stream.
///
/// # Safety
///
/// Those bytes of the target must be writable.
#[inline(always)]
pub unsafe fn store<T: Pod, const N: usize>(
    simd: impl Simd,
    target: Target,
    offset: usize,
    block: [T; N],
) {
    // SAFETY: the caller guarantees the bytes, and `stream` gets the alignment that it needs.
    unsafe {
        let address = target.address.wrapping_add(offset);
        let is_lines = size_of_val(&block).is_multiple_of(LINE);
        if is_lines && target.streaming && address.addr().is_multiple_of(LINE) {
            stream(simd, address, bytemuck::cast_slice(&block));
        } else {
            address.cast::<[T; N]>().write_unaligned(block);
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn stream(simd: impl Simd, address: *mut u8, lines: &[u8]) {
    use std::arch::x86_64::{_mm_stream_si128, _mm256_stream_si256, _mm512_stream_si512};
    macro_rules! by {
        ($instruction:ident, $width:literal) => {
            for offset in (0..lines.len() / $width).map(|vector| vector * $width) {
                let vector = bytemuck::pod_read_unaligned(&lines[offset..offset + $width]);
                // SAFETY: the caller gives aligned, writable lines; the level has the instruction.
                unsafe { $instruction(address.add(offset).cast(), vector) }
            }
        };
    }
    if simd.level().as_avx512().is_some() {
        by!(_mm512_stream_si512, 64);
    } else if simd.level().as_avx2().is_some() {
        by!(_mm256_stream_si256, 32);
    } else {
        by!(_mm_stream_si128, 16);
    }
}

/// Arm cores notice a run of whole-line stores, and bypass the cache by themselves.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
unsafe fn stream(_: impl Simd, address: *mut u8, lines: &[u8]) {
    // SAFETY: the caller gives writable lines.
    unsafe { address.copy_from_nonoverlapping(lines.as_ptr(), lines.len()) }
}

/// Orders this thread's streaming stores before its later stores, which a release does not.
#[inline]
pub fn finish_streaming() {
    // SAFETY: every x86-64 processor has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
