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
        let value = self.memory.group.test("fetch", || Some(self.observe(index)))?;
        Ok(value.unwrap_or(T::zeroed()))
    }

    /// Waits until the element at `index` differs from `value`, and returns what it became.
    pub fn wait(&self, index: usize, value: T) -> Result<T> {
        self.wait_until(index, Cmp::Ne, value)
    }

    /// Waits until the element at `index` compares true with `value`, and returns what it was
    /// then. For a signal, this is `signal_wait_until`.
    #[inline]
    pub fn wait_until(&self, index: usize, cmp: Cmp, value: T) -> Result<T> {
        self.remote("wait_until", index, 1, self.memory.group.rank())?;
        let unmet = || Some(Unmet::new(index, cmp, value, self.observe(index)));
        self.memory.group.wait("wait_until", unmet, || {
            Some(self.observe(index)).filter(|&now| cmp.holds(now, value))
        })
    }

    /// Whether the element at `index` compares true with `value`.
    #[inline]
    pub fn test(&self, index: usize, cmp: Cmp, value: T) -> Result<bool> {
        self.remote("test", index, 1, self.memory.group.rank())?;
        Ok(self
            .memory
            .group
            .test("test", || cmp.holds(self.observe(index), value).then_some(()))?
            .is_some())
    }

    #[inline(always)]
    fn observe(&self, index: usize) -> T {
        self.memory.group.observe(&self.memory.block, index)
    }
}

impl<'a, T: Scalar> WaitSet<'a, T> {
    /// Leaves out each element whose entry in `status` is true.
    pub fn excluding(self, status: &'a [bool]) -> Self {
        Self { excluded: Some(status), ..self }
    }

    /// Waits until each element has compared true. An empty set returns at once.
    pub fn wait_until_all(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<()> {
        let search = self.search("wait_until_all", cmp, operand.into())?;
        let mut waiting = search.condition.positions(0).peekable();
        self.window.memory.group.wait(
            search.call,
            || search.unmet(),
            || {
                while waiting.next_if(|&position| search.holds(position)).is_some() {}
                waiting.peek().is_none().then_some(())
            },
        )
    }

    /// Waits until an element compares true, and returns its position. An empty set gives `None`.
    ///
    /// It is fair: repeated calls report, in time, every element that stays true.
    pub fn wait_until_any(
        &self,
        cmp: Cmp,
        operand: impl Into<Operand<'a, T>>,
    ) -> Result<Option<usize>> {
        let search = self.search("wait_until_any", cmp, operand.into())?;
        let first = search.fair_start();
        search.wait(|| search.matches(first).next())
    }

    /// Waits until an element compares true, and returns the positions of all that do, in order.
    /// An empty set gives none.
    pub fn wait_until_some(
        &self,
        cmp: Cmp,
        operand: impl Into<Operand<'a, T>>,
    ) -> Result<Vec<usize>> {
        let search = self.search("wait_until_some", cmp, operand.into())?;
        Ok(search.wait(|| search.some())?.unwrap_or_default())
    }

    /// Whether every element compares true. That holds for an empty set.
    pub fn test_all(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<bool> {
        let search = self.search("test_all", cmp, operand.into())?;
        let look = || search.condition.positions(0).all(|at| search.holds(at)).then_some(());
        Ok(self.window.memory.group.test(search.call, look)?.is_some())
    }

    /// [`Self::wait_until_any`] that does not wait.
    pub fn test_any(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<Option<usize>> {
        let search = self.search("test_any", cmp, operand.into())?;
        self.window.memory.group.test(search.call, || search.matches(search.fair_start()).next())
    }

    /// [`Self::wait_until_some`] that does not wait.
    pub fn test_some(&self, cmp: Cmp, operand: impl Into<Operand<'a, T>>) -> Result<Vec<usize>> {
        let search = self.search("test_some", cmp, operand.into())?;
        Ok(self.window.memory.group.test(search.call, || search.some())?.unwrap_or_default())
    }

    fn search(
        &self,
        call: &'static str,
        cmp: Cmp,
        operand: Operand<'a, T>,
    ) -> Result<Search<'a, T>> {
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
        Ok(Search {
            call,
            window: self.window,
            condition: Condition { elements: start..end, excluded, cmp, operand },
        })
    }
}

/// A checked comparison over a set.
struct Search<'a, T> {
    call: &'static str,
    window: &'a Window<T>,
    condition: Condition<'a, T>,
}

impl<T: Scalar> Search<'_, T> {
    fn holds(&self, position: usize) -> bool {
        self.condition
            .holds(position, self.window.observe(self.condition.elements.start + position))
    }

    fn matches(&self, first: usize) -> impl Iterator<Item = usize> {
        self.condition.positions(first).filter(|&position| self.holds(position))
    }

    fn some(&self) -> Option<Vec<usize>> {
        Some(Vec::from_iter(self.matches(0))).filter(|positions| !positions.is_empty())
    }

    fn unmet(&self) -> Option<Unmet> {
        self.condition.first_unmet(|index| self.window.observe(index))
    }

    fn fair_start(&self) -> usize {
        self.condition.fair_start(&self.window.memory.searches)
    }

    /// Waits for `look`, unless the set is empty.
    fn wait<R>(&self, mut look: impl FnMut() -> Option<R>) -> Result<Option<R>> {
        let is_empty = self.condition.positions(0).next().is_none();
        self.window.memory.group.wait(
            self.call,
            || self.unmet(),
            || if is_empty { Some(None) } else { look().map(Some) },
        )
    }
}
