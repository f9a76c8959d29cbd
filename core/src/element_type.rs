//! The type of a call's elements as its caller sees it, which may be more specific than a
//! [`DType`].

use std::fmt;
use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use crate::DType;

/// A [`DType`], and the logical type that is stored in it, such as `bool` in `u8`.
///
/// Ranks must agree on both. A plain [`DType`] converts into this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementType {
    /// The type in which the elements are moved and reduced. Counts are in these.
    pub dtype: DType,
    logical: u32,
}

impl ElementType {
    /// The width of [`Self::to_bits`].
    pub const BITS: u32 = 4 + Self::LOGICAL_BITS;

    const LOGICAL_BITS: u32 = 28;
    const PLAIN: u32 = 0;
    const COMPLEX: u32 = 1;
    /// Set in the code of every type that is known only by a hash of its name.
    const NAMED: u32 = 1 << (Self::LOGICAL_BITS - 1);

    /// Booleans, one to a byte.
    pub const BOOL: Self = Self { dtype: DType::U8, logical: 2 };

    /// Complex numbers, each stored as two of `dtype`.
    pub fn complex(dtype: DType) -> Self {
        Self { dtype, logical: Self::COMPLEX }
    }

    /// Any other type, stored as `dtype`. Ranks agree on it if they give the same `name`.
    pub fn named(name: &[u8], dtype: DType) -> Self {
        let mut hasher = SipHasher13::new();
        hasher.write(name);
        Self { dtype, logical: Self::NAMED | (hasher.finish() as u32 % Self::NAMED) }
    }

    /// A nonzero code, for signatures and message headers.
    #[inline(always)]
    pub fn to_bits(self) -> u32 {
        self.logical << 4 | (self.dtype as u32 + 1)
    }

    /// The reverse of [`Self::to_bits`].
    pub fn from_bits(bits: u32) -> Option<Self> {
        Some(Self {
            dtype: DType::from_repr((bits as u8 & 15).checked_sub(1)?)?,
            logical: bits >> 4,
        })
    }
}

impl From<DType> for ElementType {
    #[inline(always)]
    fn from(dtype: DType) -> Self {
        Self { dtype, logical: Self::PLAIN }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.logical {
            Self::PLAIN => write!(f, "{}", self.dtype),
            Self::COMPLEX => write!(f, "{} (halves of complex numbers)", self.dtype),
            _ if *self == Self::BOOL => write!(f, "bool"),
            code => {
                write!(f, "{} (holding another type, whose name hashes to {code:x})", self.dtype)
            }
        }
    }
}
