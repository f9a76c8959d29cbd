//! Waiting for, and testing, this rank's copy of a window.

use std::ops::Range;

use symcoll_core::{Condition, OneSided, Unmet};

use crate::{Cmp, Error, Operand, Result, Scalar, Window};

/// Some of a window's elements, to wait on or test together.
///
/// Each call compares them with one value, or with a slice that has a value for each: the vector
/// form. Positions, in results and in those slices, count from the start of the set. Whoever sees
/// an element change also sees what its writer put before signalling or fencing.
///
/// ```
/// # use symcoll::Cmp;
/// # let world = symcoll::init()?;
/// let flags = world.window::<u32>(4)?;
/// flags.write(0, &[5, 0, 7, 7])?;
/// let handled = [true, false, false, false];
/// assert_eq!(flags.all().excluding(&handled).wait_until_some(Cmp::Gt, 0)?, [2, 3]);
/// assert_eq!(flags.range(1..3).test_any(Cmp::Eq, &[1, 7])?, Some(1));
/// # Ok::<(), symcoll::Error>(())
/// ```
#[derive(Clone)]
pub struct WaitSet<'a, T> {
    window: &'a Window<T>,
    elements: Range<usize>,
    excluded: Option<&'a [bool]>,
}

impl<T: Scalar> Window<T> {
    /// Every element, to wait on or test.
    pub fn all(&self) -> WaitSet<'_, T> {
        self.range(0..self.len())
    }

    /// The elements in `elements`, to wait on or test.
    pub fn range(&self, elements: Range<usize>) -> WaitSet<'_, T> {
        WaitSet { window: self, elements, excluded: None }
    }

    /// The element at `index` now. For a signal, this is `signal_fetch`.
    #[inline]
    pub fn fetch(&self, index: usize) -> Result<T> {
        self.remote("fetch", index, 1, self.memory.group.rank())?;
        let value = self.backend().test("fetch", || Some(self.observe(index)))?;
        Ok(value.unwrap_or(T::zeroed()))
    }

    /// Waits until the element at `index` differs from `value`, and returns what it became.
    pub fn wait(&self, index: usize, value: T) -> Result<T> {
        self.wait_until(index, Cmp::Ne, value)
    }

    /// Waits until the element at `index` satisfies the comparison with `value`, and returns what
    /// it was then. For a signal, this is `signal_wait_until`.
    #[inline]
    pub fn wait_until(&self, index: usize, cmp: Cmp, value: T) -> Result<T> {
        self.remote("wait_until", index, 1, self.memory.group.rank())?;
        let unmet = || Some(Unmet::new(index, cmp, value, self.observe(index)));
        self.backend().wait("wait_until", unmet, || {
            Some(self.observe(index)).filter(|&now| cmp.holds(now, value))
        })
    }

    /// Whether the element at `index` satisfies the comparison with `value`.
    #[inline]
    pub fn test(&self, index: usize, cmp: Cmp, value: T) -> Result<bool> {
        self.remote("test", index, 1, self.memory.group.rank())?;
        let poll = || cmp.holds(self.observe(index), value).then_some(());
        Ok(self.backend().test("test", poll)?.is_some())
    }

    #[inline(always)]
    fn observe(&self, index: usize) -> T {
        self.backend().load(&self.memory.block, index)
    }
}

impl<'a, T: Scalar> WaitSet<'a, T> {
    /// Leaves out each element whose entry in `status` is true.
    pub fn excluding(self, status: &'a [bool]) -> Self {
        Self { excluded: Some(status), ..self }
    }

    /// Waits until each element has satisfied the comparison. An empty set returns at once.
    pub fn wait_until_all(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<()> {
        let condition = self.condition("wait_until_all", cmp, operand.into())?;
        self.window.backend().wait_until_all(&self.window.memory.block, &condition)
    }

    /// Waits until an element satisfies the comparison, and returns its position. An empty set
    /// gives `None`.
    ///
    /// It is fair: repeated calls report, in time, every element that stays true.
    pub fn wait_until_any(
        &self,
        cmp: Cmp,
        operand: impl Into<Operand<'a, T>>,
    ) -> Result<Option<usize>> {
        let condition = self.condition("wait_until_any", cmp, operand.into())?;
        let first = condition.fair_start(&self.window.memory.searches);
        self.window.backend().wait_until_any(&self.window.memory.block, &condition, first)
    }

    /// Waits until an element satisfies the comparison, and returns the positions of all that do,
    /// in order. An empty set gives none.
    pub fn wait_until_some(
        &self,
        cmp: Cmp,
        operand: impl Into<Operand<'a, T>>,
    ) -> Result<Vec<usize>> {
        let condition = self.condition("wait_until_some", cmp, operand.into())?;
        self.window.backend().wait_until_some(&self.window.memory.block, &condition)
    }

    /// Whether every element satisfies the comparison. That holds for an empty set.
    pub fn test_all(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<bool> {
        let condition = self.condition("test_all", cmp, operand.into())?;
        let holds = |position| condition.holds(position, |index| self.window.observe(index));
        let poll = || condition.positions(0).all(holds).then_some(());
        Ok(self.window.backend().test("test_all", poll)?.is_some())
    }

    /// [`Self::wait_until_any`] that does not wait.
    pub fn test_any(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<Option<usize>> {
        let condition = self.condition("test_any", cmp, operand.into())?;
        let first = condition.fair_start(&self.window.memory.searches);
        let poll = || condition.matches(first, |index| self.window.observe(index)).next();
        self.window.backend().test("test_any", poll)
    }

    /// [`Self::wait_until_some`] that does not wait.
    pub fn test_some(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<Vec<usize>> {
        let condition = self.condition("test_some", cmp, operand.into())?;
        let poll = || condition.some(|index| self.window.observe(index));
        Ok(self.window.backend().test("test_some", poll)?.unwrap_or_default())
    }

    /// Checks the set and the arguments.
    fn condition(
        &self,
        call: &'static str,
        cmp: Cmp,
        operand: Operand<'a, T>,
    ) -> Result<Condition<'a, T>> {
        let Range { start, end } = self.elements;
        let backwards = || Error::invalid(format_args!("{call}: {start}..{end} runs backwards"));
        let count = end.checked_sub(start).ok_or_else(backwards)?;
        self.window.remote(call, start, count, self.window.memory.group.rank())?;
        let values = if let Operand::Vector(values) = operand { Some(values.len()) } else { None };
        for (what, given) in [("status entries", self.excluded.map(<[_]>::len)), ("values", values)]
        {
            if let Some(given) = given.filter(|&given| given != count) {
                return Err(Error::invalid(format_args!(
                    "{call}: {given} {what} for {count} elements"
                )));
            }
        }
        let excluded = self.excluded.unwrap_or_default();
        Ok(Condition { elements: start..end, excluded, cmp, operand })
    }
}
