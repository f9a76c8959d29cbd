//! The one-sided primitives, as a backend provides them.

use std::sync::atomic::Ordering;

use crate::{Atomic, Bitwise, Cause, Condition, DType, Error, Result, Scalar};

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
/// The caller has checked ranks and bounds, so a backend may panic on a bad one. On return a
/// write's source may be reused. The write need not be complete, only ordered as `fence` and
/// `quiet` promise.
///
/// A write to the caller's own rank is complete on return.
pub trait OneSided {
    /// A symmetric allocation.
    type Memory;

    /// Copies `source` to `rank`.
    fn put(&self, target: Remote<Self::Memory>, source: &[u8], rank: usize) -> Result<()>;

    /// Copies from `rank` into `target`.
    fn get(&self, target: &mut [u8], source: Remote<Self::Memory>, rank: usize) -> Result<()>;

    /// Puts `data` to each of `ranks`, and then changes a signal there. A rank that sees the signal
    /// also sees the data, and this thread's earlier puts and signals to it.
    fn put_signal<T: Bitwise>(
        &self,
        data: (Remote<Self::Memory>, &[u8]),
        signal: (Remote<Self::Memory>, Signal<T>),
        ranks: impl IntoIterator<Item = usize>,
    ) -> Result<()>;

    /// Applies an atomic operation on `rank`, and returns the earlier value.
    fn fetch_op<T: Atomic>(
        &self,
        target: Remote<Self::Memory>,
        update: Update<T>,
        order: Ordering,
        rank: usize,
    ) -> Result<T>;

    /// Waits until each element of `condition`, in this rank's copy, has satisfied the comparison.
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
