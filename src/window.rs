//! Symmetric memory that peers reach at any time.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use symcoll_core::Remote;
use symcoll_cpu::{Block, Group};

use crate::{Element, Error, Result};

/// Symmetric memory for one-sided calls, from [`Team::window`](crate::Team::window).
///
/// Every member has a copy, and may write any other's at any time. So a window lends no slices:
/// its owner copies in and out, or waits on it.
///
/// Dropping it never waits. The memory is freed once every member has dropped its own.
pub struct Window<T> {
    pub(crate) group: Arc<Group>,
    pub(crate) block: Arc<Block>,
    /// What keeps other hosts serving it, if the team spans any.
    hold: Option<Arc<dyn Any + Send + Sync>>,
    count: usize,
    /// Counts the searches of this window, so that each starts somewhere else.
    pub(crate) searches: Arc<AtomicU64>,
    element: PhantomData<T>,
}

/// A window of 64-bit signals. A `Window<u32>` or `Window<i32>` holds 32-bit ones.
pub type Signals = Window<u64>;

/// One element of a window, on whichever rank a call names.
#[derive(Clone, Copy)]
pub struct Slot<'a, T> {
    pub(crate) window: &'a Window<T>,
    pub(crate) index: usize,
}

impl<T: Element> Window<T> {
    pub(crate) fn new(group: Arc<Group>, block: Arc<Block>, count: usize) -> Self {
        let hold = group.abroad().map(|abroad| abroad.expose(&group, &block));
        Self { group, block, hold, count, searches: Arc::default(), element: PhantomData }
    }

    /// The number of elements in each rank's copy.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The same memory, as elements of another type. It is freed once all its views are dropped.
    pub fn cast<U: Element>(&self) -> Window<U> {
        let (group, block, searches) =
            (self.group.clone(), self.block.clone(), self.searches.clone());
        Window {
            group,
            block,
            hold: self.hold.clone(),
            count: self.count * size_of::<T>() / size_of::<U>(),
            searches,
            element: PhantomData,
        }
    }

    /// The element at `index`, for a signal or an atomic operation.
    pub fn at(&self, index: usize) -> Slot<'_, T> {
        Slot { window: self, index }
    }

    /// Copies from this rank's copy, starting at `offset`. It works on a failed team too.
    #[inline]
    pub fn read(&self, offset: usize, target: &mut [T]) -> Result<()> {
        let source = self.remote("read", offset, target.len(), self.group.rank())?;
        if self.group.is_inherited() {
            return Err(Error::Forked);
        }
        self.group.read(bytemuck::cast_slice_mut(target), source.memory, source.offset);
        Ok(())
    }

    /// Copies into this rank's copy, starting at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, source: &[T]) -> Result<()> {
        let target = self.remote("write", offset, source.len(), self.group.rank())?;
        symcoll_core::OneSided::put(&*self.group, target, bytemuck::cast_slice(source))
    }

    /// The address of `rank`'s copy in this process, valid while this window lives. A rank on
    /// another host has none.
    ///
    /// Accesses through it are the caller's to order. A store rings no doorbell, so a rank that
    /// sleeps in a wait notices it within 10 ms.
    pub fn peer_ptr(&self, rank: usize) -> Result<*mut T> {
        self.remote("peer_ptr", 0, 0, rank)?;
        let afar = || Error::invalid(format_args!("peer_ptr: rank {rank} is on another host"));
        Ok(self.block.address(self.group.seat_of(rank).ok_or_else(afar)?).cast())
    }

    /// Checks that `count` elements from `offset` exist on `rank`.
    #[inline(always)]
    pub(crate) fn remote(
        &self,
        call: &'static str,
        offset: usize,
        count: usize,
        rank: usize,
    ) -> Result<Remote<'_, Block>> {
        if rank >= self.group.size() || offset > self.count || count > self.count - offset {
            return Err(self.out_of_bounds(call, offset, count, rank));
        }
        Ok(Remote { memory: &self.block, rank, offset: offset * size_of::<T>() })
    }

    #[cold]
    fn out_of_bounds(&self, call: &str, offset: usize, count: usize, rank: usize) -> Error {
        Error::Invalid(match self.group.size() {
            size if rank >= size => format!("{call}: there is no rank {rank} in a team of {size}"),
            _ => format!("{call}: {count} elements from offset {offset} do not fit in a {self:?}"),
        })
    }
}

impl<T: Element> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "window of {} x {}", self.count, T::DTYPE)
    }
}
