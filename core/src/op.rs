//! Reduction operators.

use crate::{DType, Error, Result};

/// How a reduction combines the ranks' elements: in rank order, host by host. The bits depend only
/// on which ranks share a host.
///
/// Floats narrower than `f32` accumulate in `f32` and round once. Integer sums and products wrap.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumDiscriminants)]
#[strum_discriminants(name(OpKind), repr(u8), strum(serialize_all = "lowercase"))]
#[strum_discriminants(doc = "An [`Op`] without its factor.")]
#[strum_discriminants(derive(
    strum::Display,
    strum::EnumString,
    strum::FromRepr,
    strum::VariantArray
))]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least element. NaN propagates, and -0 is below +0.
    Min,
    /// The greatest element. NaN propagates, and +0 is above -0.
    Max,
    /// The sum, divided once by the number of ranks. For integers it is the exact mean, truncated.
    Avg,
    /// The sum after each input is multiplied by a factor, which is the same on all ranks.
    ScaledSum(f64),
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

impl Op {
    /// The factor of a scaled sum, and 1 for the other operators.
    #[inline]
    pub fn factor(self) -> f64 {
        if let Self::ScaledSum(factor) = self { factor } else { 1.0 }
    }

    /// What combines partial results: inputs have been scaled before, and the total is divided
    /// after.
    pub fn partial(self) -> Self {
        if matches!(self, Self::Avg | Self::ScaledSum(_)) { Self::Sum } else { self }
    }

    /// The type of a partial result for `dtype`, and how many bytes of it each byte of input
    /// becomes.
    ///
    /// An integer average must not overflow. For 64-bit inputs it sums the high and the low 32 bits
    /// separately, in two accumulators.
    pub fn accumulator(self, dtype: DType) -> (DType, usize) {
        match dtype.size() {
            size if !dtype.is_scalar() => (DType::F32, 4 / size),
            size @ (1 | 2) if self == Self::Avg => (DType::I32, 4 / size),
            4 if self == Self::Avg && dtype.is_integer() => (DType::F64, 2),
            _ if self == Self::Avg && dtype.is_integer() => (DType::I64, 2),
            _ => (dtype, 1),
        }
    }

    /// Refuses a type on which this operator has no meaning.
    #[inline]
    pub fn check(self, dtype: DType) -> Result<()> {
        match self {
            Self::And | Self::Or | Self::Xor if !dtype.is_integer() => Err(Error::invalid(
                format_args!("{} needs integers, not {dtype}", OpKind::from(self)),
            )),
            Self::ScaledSum(factor) if dtype.is_integer() && factor as i64 as f64 != factor => {
                Err(Error::invalid(format_args!("{dtype} cannot be scaled by {factor}")))
            }
            _ => Ok(()),
        }
    }
}

impl OpKind {
    /// The operator of this kind. Only a scaled sum uses `factor`.
    pub fn with_factor(self, factor: f64) -> Op {
        match self {
            Self::Sum => Op::Sum,
            Self::Prod => Op::Prod,
            Self::Min => Op::Min,
            Self::Max => Op::Max,
            Self::Avg => Op::Avg,
            Self::ScaledSum => Op::ScaledSum(factor),
            Self::And => Op::And,
            Self::Or => Op::Or,
            Self::Xor => Op::Xor,
        }
    }
}
