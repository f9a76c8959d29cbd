//! How each element type widens to its accumulator, and narrows back.

use bytemuck::{Pod, Zeroable};
use fearless_simd::Simd;
use symcoll_core::{F8E4M3, F8E5M2, Minifloat, Scalar, bf16, f16};

/// A type in which a reduction is carried out.
pub trait Accumulator: Pod {
    /// The factor of a scaled sum. The accumulators of integer averages have no use for one.
    fn from_factor(_: f64) -> Self {
        Self::zeroed()
    }

    /// The sum, which wraps for integers.
    fn added(self, other: Self) -> Self;

    /// The quotient by a number of ranks, truncated for integers.
    fn divided(self, ranks: usize) -> Self;
}

/// An element in memory.
pub trait Lane: Pod {
    type Wide: Accumulator;

    fn widen(self) -> Self::Wide;

    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_all<const N: usize>(_: impl Simd, lanes: [Self; N]) -> [Self::Wide; N] {
        map(lanes, Self::widen)
    }

    #[inline(always)]
    fn narrow_all<const N: usize>(_: impl Simd, wide: [Self::Wide; N]) -> [Self; N] {
        map(wide, Self::narrow)
    }
}

/// Like `array::map`, which is not always inlined and would then miss the caller's SIMD level.
#[inline(always)]
pub fn map<A: Copy, B: Pod, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [Zeroable::zeroed(); N];
    for lane in 0..N {
        to[lane] = f(from[lane]);
    }
    to
}

macro_rules! native {
    ($($($type:ty)* => |$factor:ident| $convert:expr;)*) => {$($(
        impl Accumulator for $type {
            #[inline(always)]
            fn from_factor($factor: f64) -> Self {
                $convert as Self
            }

            #[inline(always)]
            fn added(self, other: Self) -> Self {
                self.plus(other)
            }


            #[inline(always)]
            fn divided(self, ranks: usize) -> Self {
                self / ranks as Self
            }
        }

        impl Lane for $type {
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }
        }
    )*)*};
}

native! {
    i8 u8 i16 u16 i32 u32 i64 u64 => |factor| factor as i64;
    f32 f64 => |factor| factor;
}

macro_rules! fp8 {
    ($($type:ty, |$code:ident| $half:expr, $scale:literal;)*) => {$(
        impl Lane for $type {
            type Wide = f32;

            /// Through the bits of an `f16`, which processors widen by themselves.
            #[inline(always)]
            fn widen_all<const N: usize>(simd: impl Simd, lanes: [Self; N]) -> [f32; N] {
                let halves = map(lanes, #[inline(always)] |Self($code)| f16::from_bits($half));
                map(f16::widen_all(simd, halves), #[inline(always)] |wide| wide * $scale)
            }

            #[inline(always)]
            fn widen(self) -> f32 {
                self.to_f32()
            }

            #[inline(always)]
            fn narrow(wide: f32) -> Self {
                Self::from_f32(wide)
            }
        }
    )*};
}

fp8! {
    F8E4M3, |code| if code & 0x7f == 0x7f { u16::MAX } else { (i16::from(code as i8) << 7) as u16 & 0xbf80 }, 256.0;
    F8E5M2, |code| u16::from(code) << 8, 1.0;
}

// The conversions of `half` branch, and so do not vectorise.
impl Lane for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits((if wide.is_nan() { u32::MAX } else { rounded } >> 16) as u16)
    }
}

impl Lane for f16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        Minifloat::F16.widen(self.to_bits().into())
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        Self::from_bits(Minifloat::F16.narrow(wide) as u16)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn widen_all<const N: usize>(simd: impl Simd, lanes: [Self; N]) -> [f32; N] {
        use std::arch::x86_64::{_mm256_cvtph_ps, _mm512_cvtph_ps};
        if N.is_multiple_of(16) && simd.level().as_avx512().is_some() {
            // SAFETY: the level has AVX-512.
            by_vector(
                lanes,
                #[inline(always)]
                |vector| unsafe { _mm512_cvtph_ps(vector) },
            )
        } else if N.is_multiple_of(8) && simd.level().as_avx2().is_some() {
            // SAFETY: the level has F16C.
            by_vector(
                lanes,
                #[inline(always)]
                |vector| unsafe { _mm256_cvtph_ps(vector) },
            )
        } else {
            map(lanes, Self::widen)
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn narrow_all<const N: usize>(simd: impl Simd, wide: [f32; N]) -> [Self; N] {
        use std::arch::x86_64::{
            _MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtps_ph, _mm512_cvtps_ph,
        };
        if N.is_multiple_of(16) && simd.level().as_avx512().is_some() {
            // SAFETY: the level has AVX-512.
            by_vector(
                wide,
                #[inline(always)]
                |vector| unsafe { _mm512_cvtps_ph::<NEAREST>(vector) },
            )
        } else if N.is_multiple_of(8) && simd.level().as_avx2().is_some() {
            // SAFETY: the level has F16C.
            by_vector(
                wide,
                #[inline(always)]
                |vector| unsafe { _mm256_cvtps_ph::<NEAREST>(vector) },
            )
        } else {
            map(wide, Self::narrow)
        }
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn widen_all<const N: usize>(_: impl Simd, lanes: [Self; N]) -> [f32; N] {
        use std::arch::aarch64::{float16x4_t, vcvt_f32_f16};
        // SAFETY: every aarch64 processor has the instruction, and any bits are valid halves.
        let widen = |four| unsafe { vcvt_f32_f16(std::mem::transmute::<u64, float16x4_t>(four)) };
        if N.is_multiple_of(4) { by_vector(lanes, widen) } else { map(lanes, Self::widen) }
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    fn narrow_all<const N: usize>(_: impl Simd, wide: [f32; N]) -> [Self; N] {
        use std::arch::aarch64::{float16x4_t, vcvt_f16_f32};
        // SAFETY: every aarch64 processor has the instruction, and any bits are a valid `u64`.
        let narrow = |four| unsafe { std::mem::transmute::<float16x4_t, u64>(vcvt_f16_f32(four)) };
        if N.is_multiple_of(4) { by_vector(wide, narrow) } else { map(wide, Self::narrow) }
    }
}

/// Converts an array through an instruction that takes a vector `V` and gives a vector `W`.
#[inline(always)]
fn by_vector<A: Pod, B: Pod, V: Pod, W: Pod, const N: usize>(
    from: [A; N],
    convert: impl Fn(V) -> W,
) -> [B; N] {
    let lanes = size_of::<V>() / size_of::<A>();
    let mut to = [B::zeroed(); N];
    for vector in 0..N / lanes {
        let part = vector * lanes..(vector + 1) * lanes;
        let converted =
            convert(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[part.clone()])));
        to[part].copy_from_slice(bytemuck::cast_slice(&[converted]));
    }
    to
}
