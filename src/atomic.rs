//! Atomic operations on any rank's element.

use std::sync::atomic::Ordering;

use symcoll_core::{OneSided, Update};

use crate::{Atomic, Bitwise, Context, Result, Scope, Slot};

/// One element of a window on one rank, for atomic operations. Each `fetch_` returns the value
/// that the element had before.
///
/// ```
/// # let world = symcoll::init()?;
/// let next_task = world.window::<u64>(1)?;
/// let mine = world.atomic(next_task.at(0), 0).fetch_add(1)?;
/// assert!(mine < world.size() as u64);
/// # Ok::<(), symcoll::Error>(())
/// ```
///
/// Floats have no bitwise operations:
///
/// ```compile_fail,E0599
/// # let world = symcoll::init()?;
/// let total = world.window::<f32>(1)?;
/// world.atomic(total.at(0), 0).fetch_or(1.0)?;
/// # Ok::<(), symcoll::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct AtomicRef<'a, T> {
    context: &'a Context,
    slot: Slot<'a, T>,
    rank: usize,
    order: Ordering,
}

impl Context {
    /// `slot` on `rank`, for operations that are sequentially consistent across all ranks.
    #[inline]
    pub fn atomic<'a, T: Atomic>(&'a self, slot: Slot<'a, T>, rank: usize) -> AtomicRef<'a, T> {
        AtomicRef { context: self, slot, rank, order: Ordering::SeqCst }
    }
}

impl<T: Atomic> AtomicRef<'_, T> {
    /// Uses another memory order. A load takes only its acquiring half, a store its releasing half.
    pub fn with_order(self, order: Ordering) -> Self {
        Self { order, ..self }
    }

    /// Allows a narrower scope. On the host every operation is atomic across all ranks anyway.
    pub fn with_scope(self, _: Scope) -> Self {
        self
    }

    /// The value.
    pub fn load(&self) -> Result<T> {
        self.apply("load", Update::Load)
    }

    /// Replaces the value.
    pub fn store(&self, value: T) -> Result<()> {
        self.apply("store", Update::Store(value)).map(drop)
    }

    /// Replaces the value, and returns the earlier one.
    pub fn exchange(&self, value: T) -> Result<T> {
        self.apply("exchange", Update::Exchange(value))
    }

    /// Stores `new` if the element has the bits of `expected`. It never fails spuriously.
    ///
    /// The inner result holds the value seen: `Ok` if it was replaced, and `Err` if not.
    pub fn compare_exchange(&self, expected: T, new: T) -> Result<Result<T, T>> {
        let seen = self.apply("compare_exchange", Update::CompareExchange { expected, new })?;
        Ok(if seen.to_word() == expected.to_word() { Ok(seen) } else { Err(seen) })
    }

    /// Adds. Integers wrap.
    pub fn fetch_add(&self, value: T) -> Result<T> {
        self.apply("fetch_add", Update::Add(value))
    }

    /// Subtracts. Integers wrap.
    pub fn fetch_sub(&self, value: T) -> Result<T> {
        self.apply("fetch_sub", Update::Add(value.negated()))
    }

    /// Keeps the lesser. NaN propagates, and -0 is below +0.
    pub fn fetch_min(&self, value: T) -> Result<T> {
        self.apply("fetch_min", Update::Min(value))
    }

    /// Keeps the greater. NaN propagates, and +0 is above -0.
    pub fn fetch_max(&self, value: T) -> Result<T> {
        self.apply("fetch_max", Update::Max(value))
    }

    /// Applies an operation that is known only at run time. A float refuses the bitwise ones.
    #[inline(always)]
    pub fn update(&self, update: Update<T>) -> Result<T> {
        update.check(T::DTYPE).and_then(|()| self.apply("an atomic operation", update))
    }

    #[inline(always)]
    fn apply(&self, call: &'static str, update: Update<T>) -> Result<T> {
        let target = self.context.remote(call, self.slot.window, self.slot.index, 1, self.rank)?;
        self.context.backend().fetch_op(target, update, self.order, self.rank)
    }
}

impl<T: Bitwise> AtomicRef<'_, T> {
    /// Bitwise and.
    pub fn fetch_and(&self, value: T) -> Result<T> {
        self.apply("fetch_and", Update::And(value))
    }

    /// Bitwise or.
    pub fn fetch_or(&self, value: T) -> Result<T> {
        self.apply("fetch_or", Update::Or(value))
    }

    /// Bitwise exclusive or.
    pub fn fetch_xor(&self, value: T) -> Result<T> {
        self.apply("fetch_xor", Update::Xor(value))
    }
}
