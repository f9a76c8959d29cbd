//! A position in a FIFO.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::AtomicU64;

/// How many bytes one end of a FIFO has written or read. It has one writer, and only grows.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Cursor(AtomicU64);

impl Cursor {
    /// Makes the bytes before `position` available to the other end.
    #[inline]
    pub fn publish(&self, position: u64) {
        self.0.store(position, Release);
    }

    /// The latest position that was published.
    #[inline]
    pub fn position(&self) -> u64 {
        self.0.load(Acquire)
    }
}
