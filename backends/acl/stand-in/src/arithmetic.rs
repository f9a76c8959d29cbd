//! What reductions and operators do to elements.

use std::ffi::c_int;
use std::ops::BitXor;
use std::sync::LazyLock;

use half::{bf16, f16};

use crate::address_space::Span;
use crate::allocation::WORD_POISON;
use crate::call::{Result, invalid};

/// Whether floats behave as badly as CANN's API reference allows.
static SLOPPY: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("STAND_IN_SLOPPY").is_some_and(|value| value == "1"));

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    F32,
    F16,
    Bf16,
    I32,
}

impl Type {
    pub fn from_code(code: c_int) -> Result<Self> {
        match code {
            0 => Ok(Self::F32),
            1 => Ok(Self::F16),
            3 => Ok(Self::I32),
            27 => Ok(Self::Bf16),
            _ => Err(invalid!("the stand-in has no data type {code}")),
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Sum,
    Min,
    Max,
    Multiply,
    /// True division for floats, and truncating division for integers.
    Divide,
    And,
    Or,
    Xor,
}

/// Sets each element of `target` to itself combined with its match in `other`, or with the only
/// element of `other`. The spans are aligned device memory, and are apart or identical.
pub fn combine(operation: Operation, element: Type, target: &Span, other: &Span) {
    match element {
        Type::F32 => combine_floats::<f32>(operation, target, other),
        Type::F16 => combine_floats::<f16>(operation, target, other),
        Type::Bf16 => combine_floats::<bf16>(operation, target, other),
        Type::I32 => combine_integers(operation, target, other),
    }
}

pub type Cast = fn(&Span, &Span);

/// The function that sets its first span from its second.
pub fn cast(from: Type, to: Type) -> Option<Cast> {
    fn convert<From: Float, To: Float>(target: &Span, source: &Span) {
        let sloppy = *SLOPPY;
        update(target, source, |_, bits| To::write(From::read(bits, sloppy), sloppy));
    }
    match (from, to) {
        (Type::F16, Type::F32) => Some(convert::<f16, f32>),
        (Type::Bf16, Type::F32) => Some(convert::<bf16, f32>),
        (Type::F32, Type::F16) => Some(convert::<f32, f16>),
        (Type::F32, Type::Bf16) => Some(convert::<f32, bf16>),
        _ => None,
    }
}

fn combine_integers(operation: Operation, target: &Span, other: &Span) {
    let apply: fn(i32, i32) -> i32 = match operation {
        Operation::Sum => i32::wrapping_add,
        Operation::Min => i32::min,
        Operation::Max => i32::max,
        Operation::Multiply => i32::wrapping_mul,
        Operation::Divide => |a, b| if b == 0 { -1 } else { a.wrapping_div(b) },
        Operation::And => |a, b| a & b,
        Operation::Or => |a, b| a | b,
        Operation::Xor => |a, b| a ^ b,
    };
    update(target, other, |a: u32, b: u32| apply(a as i32, b as i32) as u32);
}

fn combine_floats<F: Float>(operation: Operation, target: &Span, other: &Span) {
    let sloppy = *SLOPPY;
    let apply: fn(f32, f32) -> f32 = match operation {
        Operation::Sum => |a, b| a + b,
        Operation::Multiply => |a, b| a * b,
        Operation::Divide if sloppy => |a, b| a * b.recip(),
        Operation::Divide => |a, b| a / b,
        Operation::Min if sloppy => |a, b| if b < a || a.is_nan() { b } else { a },
        Operation::Max if sloppy => |a, b| if b > a || a.is_nan() { b } else { a },
        Operation::Min => |a, b| nan_or(a, b, if b.total_cmp(&a).is_lt() { b } else { a }),
        Operation::Max => |a, b| nan_or(a, b, if b.total_cmp(&a).is_gt() { b } else { a }),
        Operation::And | Operation::Or | Operation::Xor => unreachable!("floats were refused"),
    };
    // An f32 has over twice the digits of the smaller types, so rounding through it does no harm.
    update(target, other, |a, b| F::write(apply(F::read(a, sloppy), F::read(b, sloppy)), sloppy));
}

fn nan_or(a: f32, b: f32, otherwise: f32) -> f32 {
    if a.is_nan() || b.is_nan() { a + b } else { otherwise }
}

fn update<T: Bits, S: Bits>(target: &Span, source: &Span, new: impl Fn(T, S) -> T) {
    let (count, available) = (target.bytes / size_of::<T>(), source.bytes / size_of::<S>());
    assert!(available == count || available == 1);
    let step = usize::from(available == count);
    let (to, from) = (target.pointer().cast::<T>(), source.pointer().cast::<S>());
    assert!(to.is_aligned() && from.is_aligned());
    for index in 0..count {
        // SAFETY: the spans keep these elements mapped, and they are aligned.
        unsafe {
            let (to, from) = (to.add(index), from.add(index * step));
            *to = new(*to ^ T::POISON, *from ^ S::POISON) ^ T::POISON;
        }
    }
    target.wake_waiters();
}

trait Bits: Copy + BitXor<Output = Self> {
    const POISON: Self;
}

impl Bits for u16 {
    const POISON: Self = WORD_POISON as Self;
}

impl Bits for u32 {
    const POISON: Self = WORD_POISON as Self;
}

/// With `flush`, a number that is subnormal in this type becomes zero.
trait Float {
    type Bits: Bits;
    fn read(bits: Self::Bits, flush: bool) -> f32;
    fn write(value: f32, flush: bool) -> Self::Bits;
}

macro_rules! float {
    ($float:ty, $bits:ty, $narrow:expr) => {
        impl Float for $float {
            type Bits = $bits;

            #[inline]
            fn read(bits: $bits, flush: bool) -> f32 {
                let value = f32::from(Self::from_bits(bits));
                let vanishes = flush && bits & Self::INFINITY.to_bits() == 0;
                if vanishes { 0f32.copysign(value) } else { value }
            }

            #[inline]
            fn write(value: f32, flush: bool) -> $bits {
                let bits = $narrow(value).to_bits();
                let vanishes = flush && bits & Self::INFINITY.to_bits() == 0;
                if vanishes { bits & !(<$bits>::MAX >> 1) } else { bits }
            }
        }
    };
}

float!(f32, u32, std::convert::identity);
float!(f16, u16, f16::from_f32);
float!(bf16, u16, bf16::from_f32);
