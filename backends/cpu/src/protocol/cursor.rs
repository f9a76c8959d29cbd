//! A position in a pipe.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::AtomicU64;

/// How many bytes one end of a pipe has dealt with. It has one writer, and only grows.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Cursor(AtomicU64);

impl Cursor {
    /// Hands the bytes before `position` to the other end.
    #[inline]
    pub fn publish(&self, position: u64) {
        self.0.store(position, Release);
    }

    /// The end of the bytes that have been handed over.
    #[inline]
    pub fn position(&self) -> u64 {
        self.0.load(Acquire)
    }
}
