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
    // The sum is exact, and narrowing truncates.
    i32 u32 => f64, std::convert::identity, |mean| whole(mean);
}

/// The low 32 bits of `value` without its fraction. Unlike a cast, this vectorises on AVX2.
#[inline(always)]
fn whole(value: f64) -> u32 {
    let magnitude = value.abs() + INTEGERS;
    let was_rounded_up = magnitude - INTEGERS > value.abs();
    let magnitude = magnitude.to_bits().wrapping_sub(was_rounded_up.into());
    (if value < 0.0 { magnitude.wrapping_neg() } else { magnitude }) as u32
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

    /// Long division with digits of 32 bits, on the sum's magnitude.
    #[inline(always)]
    fn divided(self, ranks: usize) -> Self {
        let sign = -i64::from(self.high + (self.low >> 32) < 0);
        let signed = |value: i64| (value ^ sign) - sign;
        // AVX2 cannot convert between i64 and f64, so numbers move through a float's low bits.
        let float = |value: i64| f64::from_bits(INTEGERS.to_bits() + value as u64) - INTEGERS;
        let integer = |shifted: f64| (shifted.to_bits() - INTEGERS.to_bits()) as i64;
        // Less the mean remainder, a quotient is nearer to its floor than to any other integer.
        let divisor = ranks as f64;
        let quotient =
            |dividend: f64| (dividend - (divisor - 1.0) / 2.0) * divisor.recip() + INTEGERS;
        let high = float(signed(self.high) + (signed(self.low) >> 32));
        let first = quotient(high);
        let remainder = high - (first - INTEGERS) * divisor;
        let second =
            quotient(remainder * (1u64 << 32) as f64 + float(signed(self.low) & 0xffff_ffff));
        Self { high: signed(integer(first)), low: signed(integer(second)) }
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
