//! The lower layer as a backend provides it.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::{Atomic, Bitwise, Cause, DType, Error, Result, Scalar, with_type};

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

    /// Whether the element at `position` compares true, given how to `read` one by its index.
    #[inline]
    pub fn holds(&self, position: usize, read: impl Fn(usize) -> T) -> bool {
        self.cmp.holds(read(self.elements.start + position), self.operand_at(position))
    }

    /// The positions that compare true, in the order of [`Self::positions`].
    pub fn matches(&self, first: usize, read: impl Fn(usize) -> T) -> impl Iterator<Item = usize> {
        self.positions(first).filter(move |&position| self.holds(position, &read))
    }

    /// All the positions that compare true, if there are any.
    pub fn some(&self, read: impl Fn(usize) -> T) -> Option<Vec<usize>> {
        Some(Vec::from_iter(self.matches(0, read))).filter(|positions| !positions.is_empty())
    }

    /// The first element that compares false, given how to `read` one by its index.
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

/// How a signal changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal<T = u64> {
    /// Replaces the value.
    Set(T),
    /// Adds to the value, and wraps.
    Add(T),
}

/// The threads among which an atomic operation must be atomic. On the CPU, all act as `System`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// One thread.
    WorkItem,
    /// A wavefront or warp.
    SubGroup,
    /// A work-group or thread block.
    WorkGroup,
    /// One device.
    Device,
    /// Every rank.
    #[default]
    System,
}

/// An atomic operation that yields the element's earlier value.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
#[expect(missing_docs, reason = "each is named for its operation")]
pub enum Update<T> {
    Load,
    /// This one yields the value stored.
    Store(T),
    Exchange(T),
    CompareExchange {
        expected: T,
        new: T,
    },
    Add(T),
    Min(T),
    Max(T),
    And(T),
    Or(T),
    Xor(T),
}

impl<T> Update<T> {
    /// Refuses an element that has no such operation.
    #[inline(always)]
    pub fn check(&self, dtype: DType) -> Result<()> {
        let is_bitwise = matches!(self, Self::And(_) | Self::Or(_) | Self::Xor(_));
        if dtype.size() < 4 || (is_bitwise && !dtype.is_integer()) {
            return Err(Error::invalid(format_args!("{dtype} has no such atomic operation")));
        }
        Ok(())
    }

    /// The same operation, with each operand converted.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Update<U> {
        match self {
            Self::Load => Update::Load,
            Self::Store(value) => Update::Store(convert(value)),
            Self::Exchange(value) => Update::Exchange(convert(value)),
            Self::CompareExchange { expected, new } => {
                Update::CompareExchange { expected: convert(expected), new: convert(new) }
            }
            Self::Add(value) => Update::Add(convert(value)),
            Self::Min(value) => Update::Min(convert(value)),
            Self::Max(value) => Update::Max(convert(value)),
            Self::And(value) => Update::And(convert(value)),
            Self::Or(value) => Update::Or(convert(value)),
            Self::Xor(value) => Update::Xor(convert(value)),
        }
    }
}

impl<T: Scalar> Update<T> {
    /// What an element that held `earlier` holds afterwards.
    pub fn applied_to(self, earlier: T) -> T {
        let bits = earlier.to_word();
        match self {
            Self::Store(value) | Self::Exchange(value) => value,
            Self::CompareExchange { expected, new } if expected.to_word() == bits => new,
            Self::Load | Self::CompareExchange { .. } => earlier,
            Self::Add(value) => earlier.plus(value),
            Self::Min(value) => earlier.least(value),
            Self::Max(value) => earlier.greatest(value),
            Self::And(value) => T::from_word(bits & value.to_word()),
            Self::Or(value) => T::from_word(bits | value.to_word()),
            Self::Xor(value) => T::from_word(bits ^ value.to_word()),
        }
    }
}

impl<T> From<Signal<T>> for Update<T> {
    #[inline]
    fn from(signal: Signal<T>) -> Self {
        match signal {
            Signal::Set(value) => Self::Store(value),
            Signal::Add(value) => Self::Add(value),
        }
    }
}

/// A symmetric address: the same position in every member's copy of an allocation.
#[derive(Debug)]
pub struct Remote<'a, M> {
    /// The allocation.
    pub memory: &'a M,
    /// Bytes from its start.
    pub offset: usize,
}

impl<M> Copy for Remote<'_, M> {}

impl<M> Clone for Remote<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

/// The primitives of a backend. The public one-sided calls are these, and they are enough to run
/// every collective.
///
/// The caller has checked ranks and bounds, so a backend may panic on a bad one. On return a write's
/// source may be reused. The write need not be complete, only ordered as `fence` and `quiet` promise.
pub trait OneSided {
    /// A symmetric allocation.
    type Memory;

    /// Copies `source` to `rank`.
    fn put(&self, target: Remote<Self::Memory>, source: &[u8], rank: usize) -> Result<()>;

    /// Copies from `rank` into `target`.
    fn get(&self, target: &mut [u8], source: Remote<Self::Memory>, rank: usize) -> Result<()>;

    /// Puts `data` to each of `ranks`, and then changes a signal there. A rank that sees the signal
    /// also sees the data, and this thread's earlier puts to it.
    fn put_signal<T: Bitwise>(
        &self,
        data: (Remote<Self::Memory>, &[u8]),
        signal: (Remote<Self::Memory>, Signal<T>),
        ranks: Range<usize>,
    ) -> Result<()>;

    /// Applies an atomic operation on `rank`, and returns the earlier value.
    fn fetch_op<T: Atomic>(
        &self,
        target: Remote<Self::Memory>,
        update: Update<T>,
        order: Ordering,
        rank: usize,
    ) -> Result<T>;

    /// Waits until each element of `condition`, in this rank's copy, has compared true.
    fn wait_until_all<T: Scalar>(
        &self,
        memory: &Self::Memory,
        condition: &Condition<T>,
    ) -> Result<()>;

    /// Waits until one does, and returns its position. The search may start at position `first`.
    /// A condition with no elements gives `None`.
    fn wait_until_any<T: Scalar>(
        &self,
        memory: &Self::Memory,
        condition: &Condition<T>,
        first: usize,
    ) -> Result<Option<usize>>;

    /// Waits until one does, and returns the positions of all that do.
    fn wait_until_some<T: Scalar>(
        &self,
        memory: &Self::Memory,
        condition: &Condition<T>,
    ) -> Result<Vec<usize>>;

    /// Orders earlier writes before later ones, for each member.
    fn fence(&self) -> Result<()>;

    /// Completes earlier writes.
    fn quiet(&self) -> Result<()>;

    /// Fails the team, which ends every member's waits, and returns its error.
    fn fail(&self, cause: Cause) -> Error;
}
