//! Integers as the inputs of an average, with accumulators that cannot overflow.
//!
//! A sum has at most [`MAX_RANKS`] terms, so it needs ten more bits than its inputs. The layouts
//! are those that [`Op::accumulator`](symcoll_core::Op::accumulator) names. No processor divides
//! integer vectors, so quotients are taken in floating point, where they are exact.

use bytemuck::{Pod, Zeroable};
use symcoll_core::limits::MAX_RANKS;

use crate::lanes::{Accumulator, Lane};

const _: () = assert!(MAX_RANKS <= 1 << 10);

/// Floats near this are one apart. Adding it rounds a number to an integer, held in the low bits.
const INTEGERS: f64 = (3u64 << 51) as f64;

/// An integer that is being averaged.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Averaged<T>(T);

/// A sum of 8- or 16-bit integers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct ShortSum(i32);

impl Accumulator for ShortSum {
    #[inline(always)]
    fn added(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }

    /// Up to 128 ranks, the 24 bits of an `f32` tell every quotient from the next whole number.
    #[inline(always)]
    fn divided(self, ranks: usize) -> Self {
        // SAFETY: there is at least one rank, so the quotient is finite and no larger than the sum.
        Self(unsafe {
            match ranks {
                ..=128 => (self.0 as f32 / ranks as f32).to_int_unchecked(),
                _ => (f64::from(self.0) / ranks as f64).to_int_unchecked(),
            }
        })
    }
}

macro_rules! widened {
    ($($($input:ty)* => $wide:ty, $wrap:expr, |$sum:ident| $narrow:expr;)*) => {$($(
        impl Lane for Averaged<$input> {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $wrap(self.0.into())
            }

            #[inline(always)]
            fn narrow($sum: $wide) -> Self {
                Self($narrow as $input)
            }
        }
    )*)*};
}

widened! {
    i8 u8 i16 u16 => ShortSum, ShortSum, |mean| mean.0;
    i32 u32 => LongSum, LongSum, |mean| mean.0.to_bits();
}

/// `dividend / ranks`, truncated toward zero as if it had the sign of `sign`, plus [`INTEGERS`].
///
/// Moved toward zero by the mean remainder, a quotient is nearer to its truncation than to any
/// other integer. The margin is `1 / (2 * ranks)`, far more than the error of multiplying by a
/// reciprocal.
#[inline(always)]
fn quotient(dividend: f64, sign: f64, ranks: usize) -> f64 {
    let ranks = ranks as f64;
    (dividend - ((ranks - 1.0) / 2.0).copysign(sign)) * ranks.recip() + INTEGERS
}

/// A sum of 32-bit integers, which is exact. Once divided, it has the mean in its low bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct LongSum(f64);

impl Accumulator for LongSum {
    #[inline(always)]
    fn added(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    fn divided(self, ranks: usize) -> Self {
        Self(quotient(self.0, self.0, ranks))
    }
}

/// A sum of 64-bit integers, whose value is `high * 2^32 + low`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Halves {
    high: i64,
    low: i64,
}

impl Accumulator for Halves {
    #[inline(always)]
    fn added(self, other: Self) -> Self {
        Self { high: self.high.wrapping_add(other.high), low: self.low.wrapping_add(other.low) }
    }

    /// Long division with digits of 32 bits. The second digit makes up for how the first was
    /// rounded.
    #[inline(always)]
    fn divided(self, ranks: usize) -> Self {
        const BASE: f64 = (1u64 << 32) as f64;
        // AVX2 cannot convert between i64 and f64, so numbers move through a float's low bits.
        let zero = INTEGERS.to_bits() as i64;
        let float = |value: i64| f64::from_bits((zero + value) as u64) - INTEGERS;
        let (high, low) = (float(self.high), float(self.low));
        let first = high * (ranks as f64).recip() + INTEGERS;
        let remainder = high - (first - INTEGERS) * ranks as f64;
        let second = quotient(remainder * BASE + low, high * BASE + low, ranks);
        Self { high: first.to_bits() as i64, low: second.to_bits() as i64 - zero }
    }
}

macro_rules! halved {
    ($($input:ty)*) => {$(
        impl Lane for Averaged<$input> {
            type Wide = Halves;

            #[inline(always)]
            fn widen(self) -> Halves {
                Halves { high: (self.0 >> 32) as i64, low: (self.0 as u32).into() }
            }

            #[inline(always)]
            fn narrow(wide: Halves) -> Self {
                Self((wide.high << 32).wrapping_add(wide.low) as $input)
            }
        }
    )*};
}

halved!(i64 u64);
