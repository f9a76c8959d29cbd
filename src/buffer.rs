//! Symmetric memory that lends slices.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use symcoll_runtime::memory::Exclusive;

use crate::Element;

/// Symmetric memory for collectives and messages, from [`Team::buffer`](crate::Team::buffer).
///
/// It is an ordinary page-aligned slice, which peers reach only during a call that borrows it.
/// Any part of it, on any team of the same job, is recognised by address and used with no staging.
/// After a failed call, that call's output holds unspecified values.
///
/// Dropping it never waits. The memory is freed once every member has dropped its own.
pub struct Buffer<T> {
    memory: Exclusive,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    pub(crate) fn new(memory: Exclusive) -> Self {
        Self { memory, element: PhantomData }
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.memory.bytes())
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.memory.bytes_mut())
    }
}

impl<T: Element> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "buffer of {} x {}", self.len(), T::DTYPE)
    }
}
