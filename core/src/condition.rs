//! What a wait or a test looks for.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::{DType, Scalar, with_type};

/// How a wait or test compares an element (on the left) with its operand.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::FromRepr,
)]
pub enum Cmp {
    /// `==`
    #[strum(serialize = "==")]
    Eq,
    /// `!=`
    #[strum(serialize = "!=")]
    Ne,
    /// `>`
    #[strum(serialize = ">")]
    Gt,
    /// `>=`
    #[strum(serialize = ">=")]
    Ge,
    /// `<`
    #[strum(serialize = "<")]
    Lt,
    /// `<=`
    #[strum(serialize = "<=")]
    Le,
}

/// An element that a wait was still waiting for when it timed out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unmet {
    /// Its index in its array. A GPU kernel's wait on a bare pointer has none.
    pub index: Option<usize>,
    /// Its type.
    pub dtype: DType,
    /// The comparison.
    pub cmp: Cmp,
    /// The bits of the value that it was compared with.
    pub operand: u64,
    /// The bits that it held.
    pub seen: u64,
}

impl Unmet {
    /// The element at `index`, which held `seen`.
    pub fn new<T: Scalar>(index: usize, cmp: Cmp, operand: T, seen: T) -> Self {
        let (operand, seen) = (operand.to_word(), seen.to_word());
        Self { index: Some(index), dtype: T::DTYPE, cmp, operand, seen }
    }
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [operand, seen] = [self.operand, self.seen].map(|bits| {
            with_type!(self.dtype, T in scalars => T::from_word(bits).to_string(), bits.to_string())
        });
        let element = self.index.map_or("an element".into(), |index| format!("element {index}"));
        write!(f, "{element} to be {} {operand}, but it is {seen}", self.cmp)
    }
}

impl Cmp {
    /// Whether the comparison is true.
    #[inline]
    pub fn holds<T: PartialOrd>(self, element: T, operand: T) -> bool {
        match self {
            Self::Eq => element == operand,
            Self::Ne => element != operand,
            Self::Gt => element > operand,
            Self::Ge => element >= operand,
            Self::Lt => element < operand,
            Self::Le => element <= operand,
        }
    }
}

/// What elements are compared with. A value or a slice converts into it.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a, T> {
    /// One value for all elements.
    Scalar(T),
    /// One value for each element.
    Vector(&'a [T]),
}

impl<T: Scalar> From<T> for Operand<'_, T> {
    fn from(value: T) -> Self {
        Self::Scalar(value)
    }
}

impl<'a, T: Scalar> From<&'a [T]> for Operand<'a, T> {
    fn from(values: &'a [T]) -> Self {
        Self::Vector(values)
    }
}

impl<'a, T: Scalar, const N: usize> From<&'a [T; N]> for Operand<'a, T> {
    fn from(values: &'a [T; N]) -> Self {
        Self::Vector(values)
    }
}

/// A comparison over a run of this rank's elements. Positions count from the start of the run.
#[derive(Clone, Debug)]
pub struct Condition<'a, T> {
    /// The elements, as indices into the allocation.
    pub elements: Range<usize>,
    /// Empty, or one entry for each element: true leaves it out.
    pub excluded: &'a [bool],
    /// The comparison.
    pub cmp: Cmp,
    /// Its right side.
    pub operand: Operand<'a, T>,
}

impl<T: Scalar> Condition<'_, T> {
    /// The positions that take part, from `first` to the end and then from the start.
    #[inline]
    pub fn positions(&self, first: usize) -> impl Iterator<Item = usize> {
        let rotated = (first..self.elements.len()).chain(0..first);
        rotated.filter(|&position| self.excluded.get(position) != Some(&true))
    }

    /// Where to start a search for any element, given a counter that the searches share.
    ///
    /// Steps of the golden ratio cover every position, however calls on different sets interleave.
    /// A plain rotating cursor would let one set's calls starve another's elements.
    pub fn fair_start(&self, searches: &AtomicU64) -> usize {
        let turn = searches.fetch_add(0x9e37_79b9_7f4a_7c15, Ordering::Relaxed);
        ((u128::from(turn) * self.elements.len() as u128) >> 64) as usize
    }

    /// Whether the element at `position` satisfies the comparison, given how to `read` one by its
    /// index.
    #[inline]
    pub fn holds(&self, position: usize, read: impl Fn(usize) -> T) -> bool {
        self.cmp.holds(read(self.elements.start + position), self.operand_at(position))
    }

    /// The positions that satisfy the comparison, in the order of [`Self::positions`].
    pub fn matches(&self, first: usize, read: impl Fn(usize) -> T) -> impl Iterator<Item = usize> {
        self.positions(first).filter(move |&position| self.holds(position, &read))
    }

    /// All the positions that satisfy the comparison, if there are any.
    pub fn some(&self, read: impl Fn(usize) -> T) -> Option<Vec<usize>> {
        Some(Vec::from_iter(self.matches(0, read))).filter(|positions| !positions.is_empty())
    }

    /// The first element that fails the comparison, given how to `read` one by its index.
    pub fn first_unmet(&self, read: impl Fn(usize) -> T) -> Option<Unmet> {
        self.positions(0).find_map(|position| {
            let index = self.elements.start + position;
            let (operand, seen) = (self.operand_at(position), read(index));
            (!self.cmp.holds(seen, operand)).then(|| Unmet::new(index, self.cmp, operand, seen))
        })
    }

    #[inline]
    fn operand_at(&self, position: usize) -> T {
        match self.operand {
            Operand::Scalar(operand) => operand,
            Operand::Vector(operands) => operands[position],
        }
    }
}
