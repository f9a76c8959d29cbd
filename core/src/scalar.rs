//! Elements that the processor compares and combines by itself.

use crate::Element;

/// An element that waits and tests can compare: 8- to 64-bit integers, `f32` and `f64`.
pub trait Scalar: Element + PartialOrd {
    /// The bits, widened.
    fn to_word(self) -> u64;
    /// The value of the low bits of `word`.
    fn from_word(word: u64) -> Self;
    /// The sum, which wraps for integers.
    fn plus(self, other: Self) -> Self;
    /// The product, which wraps for integers.
    fn times(self, other: Self) -> Self;
    /// The negation, which wraps for integers.
    fn negated(self) -> Self;
    /// The lesser value. NaN propagates, and -0 is below +0.
    fn least(self, other: Self) -> Self;
    /// The greater value. NaN propagates, and +0 is above -0.
    fn greatest(self, other: Self) -> Self;
}

/// An element with atomic operations: 32- and 64-bit integers and floats.
pub trait Atomic: Scalar {}

/// An integer with atomic operations. These also serve as signals.
pub trait Bitwise: Atomic {}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Scalar for $type {
            #[inline(always)]
            fn to_word(self) -> u64 {
                self as u64
            }
            #[inline(always)]
            fn from_word(word: u64) -> Self {
                word as Self
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn negated(self) -> Self {
                self.wrapping_neg()
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty)*) => {$(
        impl Atomic for $type {}
        impl Scalar for $type {
            #[inline(always)]
            fn to_word(self) -> u64 {
                self.to_bits().into()
            }
            #[inline(always)]
            fn from_word(word: u64) -> Self {
                Self::from_bits(word as _)
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn negated(self) -> Self {
                -self
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two picks differ only for a NaN or for zeros, and OR keeps a NaN or a sign.
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }
        }
    )*};
}

integers!(i8 u8 i16 u16 i32 u32 i64 u64);
floats!(f32 f64);

impl Atomic for i32 {}
impl Atomic for u32 {}
impl Atomic for i64 {}
impl Atomic for u64 {}
impl Bitwise for i32 {}
impl Bitwise for u32 {}
impl Bitwise for i64 {}
impl Bitwise for u64 {}
