//! The element types that ranks exchange.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A type that can be transferred and reduced.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// This type as a run-time value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident $type:ty, $name:literal;)*) => {
        /// An [`Element`] type as a run-time value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::FromRepr, strum::VariantArray)]
        #[repr(u8)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] #[strum(serialize = $name)] $variant,)*
        }

        impl DType {
            /// Bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements! {
    I8 i8, "i8";
    U8 u8, "u8";
    I16 i16, "i16";
    U16 u16, "u16";
    I32 i32, "i32";
    U32 u32, "u32";
    I64 i64, "i64";
    U64 u64, "u64";
    F8E4M3 F8E4M3, "f8e4m3";
    F8E5M2 F8E5M2, "f8e5m2";
    F16 f16, "f16";
    BF16 bf16, "bf16";
    F32 f32, "f32";
    F64 f64, "f64";
}

impl DType {
    /// Whether this is a [`Scalar`](crate::Scalar) type, which waits can compare.
    pub const fn is_scalar(self) -> bool {
        self.is_integer() || matches!(self, Self::F32 | Self::F64)
    }

    /// Whether this is one of the integer types.
    #[inline]
    pub const fn is_integer(self) -> bool {
        self as u8 <= Self::U64 as u8
    }
}

/// Runs `$body` with `$T` as the Rust type of a [`DType`], or else `$otherwise`.
#[macro_export]
macro_rules! with_type {
    ($dtype:expr, $T:ident in scalars => $body:expr, $otherwise:expr) => {
        $crate::with_type!($dtype, $T in [I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F32 f32, F64 f64] => $body, $otherwise)
    };
    ($dtype:expr, $T:ident in atomics => $body:expr, $otherwise:expr) => {
        $crate::with_type!($dtype, $T in [I32 i32, U32 u32, I64 i64, U64 u64, F32 f32, F64 f64] => $body, $otherwise)
    };
    ($dtype:expr, $T:ident in signals => $body:expr, $otherwise:expr) => {
        $crate::with_type!($dtype, $T in [I32 i32, U32 u32, I64 i64, U64 u64] => $body, $otherwise)
    };
    ($dtype:expr, $T:ident in [$($variant:ident $type:ty),*] => $body:expr, $otherwise:expr) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            _ => $otherwise,
        }
    };
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_type!($dtype, $T in scalars => $body, $crate::with_type!($dtype, $T in [F16 $crate::f16, BF16 $crate::bf16, F8E4M3 $crate::F8E4M3] => $body, {
            type $T = $crate::F8E5M2;
            $body
        }))
    };
}

/// A floating-point format narrower than `f32`. The conversions have no branches, so they
/// vectorise.
#[derive(Clone, Copy)]
pub struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    /// The code of infinity, in formats that have one. Higher codes are NaN.
    infinity: Option<u32>,
    /// The code to which too large a magnitude rounds.
    overflow: u32,
}

impl Minifloat {
    /// IEEE 754 binary16.
    pub const F16: Self =
        Self { exponent_bits: 5, mantissa_bits: 10, infinity: Some(0x7c00), overflow: 0x7c00 };
    const E4M3: Self = Self { exponent_bits: 4, mantissa_bits: 3, infinity: None, overflow: 0x7e };
    const E5M2: Self =
        Self { exponent_bits: 5, mantissa_bits: 2, infinity: Some(0x7c), overflow: 0x7b };

    #[inline(always)]
    const fn sign_position(self) -> u32 {
        self.exponent_bits + self.mantissa_bits
    }

    /// The code of NaN, which is also the mask of a magnitude.
    #[inline(always)]
    const fn nan(self) -> u32 {
        (1 << self.sign_position()) - 1
    }

    /// What turns this format's exponent field into that of `f32`.
    #[inline(always)]
    const fn rebias(self) -> u32 {
        128 - (1 << (self.exponent_bits - 1))
    }

    /// The `f32` whose last place is worth this format's smallest step.
    #[inline(always)]
    const fn subnormal_anchor(self) -> f32 {
        f32::from_bits((self.rebias() + 24 - self.mantissa_bits) << 23)
    }

    /// The exact value of `code`.
    #[inline(always)]
    pub fn widen(self, code: u32) -> f32 {
        let magnitude = code & self.nan();
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(anchor.to_bits() | magnitude) - anchor).to_bits();
        let normal = (magnitude << (23 - self.mantissa_bits)).wrapping_add(self.rebias() << 23);
        let mut bits = if magnitude < 1 << self.mantissa_bits { subnormal } else { normal };
        if magnitude >= self.infinity.unwrap_or(self.nan()) {
            bits =
                if Some(magnitude) == self.infinity { f32::INFINITY } else { f32::NAN }.to_bits();
        }
        f32::from_bits(bits | (code >> self.sign_position()) << 31)
    }

    /// The code nearest to `value`, ties to even.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u32 {
        let dropped = 23 - self.mantissa_bits;
        let magnitude = value.abs().to_bits();
        let anchor = self.subnormal_anchor();
        let subnormal = (value.abs() + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let rounding = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        let normal = magnitude.wrapping_sub(self.rebias() << 23).wrapping_add(rounding) >> dropped;
        let finite = if magnitude < (self.rebias() + 1) << 23 { subnormal } else { normal };
        let code = if value.is_nan() { self.nan() } else { finite.min(self.overflow) };
        code | (value.to_bits() >> 31) << self.sign_position()
    }
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        impl $name {
            /// Rounds to nearest even, and saturates at the largest finite value.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                Self($format.narrow(value) as u8)
            }

            /// The exact value.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                $format.widen(self.0.into())
            }
        }
    };
}

fp8! {
    /// The bits of an 8-bit float with 4 exponent bits, no infinity, and a largest value of 448.
    F8E4M3, Minifloat::E4M3
}
fp8! {
    /// The bits of an 8-bit float with 5 exponent bits, whose largest finite value is 57344.
    F8E5M2, Minifloat::E5M2
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn f16_agrees_with_the_half_crate() {
        for code in 0..=u16::MAX {
            assert!(same(Minifloat::F16.widen(code.into()), f16::from_bits(code).to_f32()));
        }
        for high in 0..1 << 20 {
            for value in [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)) {
                let ours = f16::from_bits(Minifloat::F16.narrow(value) as u16);
                assert!(same(ours.to_f32(), f16::from_f32(value).to_f32()), "{value:e}");
            }
        }
    }

    #[test]
    fn fp8_rounds_to_nearest_even_and_saturates() {
        for (format, least, most) in
            [(Minifloat::E4M3, 1.0 / 512.0, 448.0), (Minifloat::E5M2, 1.0 / 65536.0, 57344.0)]
        {
            assert_eq!((format.widen(1), format.widen(format.overflow)), (least, most));
            for code in 0..format.overflow {
                let middle = (format.widen(code) + format.widen(code + 1)) / 2.0;
                assert_eq!(format.narrow(middle.next_down()), code);
                assert_eq!(format.narrow(middle), code + code % 2);
                assert_eq!(format.narrow(-middle.next_up()), 0x80 | (code + 1));
            }
            assert_eq!(format.widen(format.narrow(f32::NEG_INFINITY)), -most);
            assert!(format.widen(format.narrow(f32::NAN)).is_nan());
        }
    }
}
