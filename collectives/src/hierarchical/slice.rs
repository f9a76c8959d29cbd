//! Slices of a rank's own buffers.

use std::ops::Range;

use symcoll_core::executor::{Area, Place};

/// Some bytes of this rank's input, output or scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    /// Which buffer.
    pub area: Area,
    /// Bytes from its start.
    pub start: usize,
    /// The length.
    pub bytes: usize,
}

impl Slice {
    /// No bytes.
    pub const NONE: Self = Self { area: Area::Scratch, start: 0, bytes: 0 };

    /// The bytes at `range` in `area`.
    pub fn new(area: Area, range: Range<usize>) -> Self {
        Self { area, start: range.start, bytes: range.len() }
    }

    /// The bytes at `range` within it.
    pub fn part(self, range: Range<usize>) -> Self {
        Self::new(self.area, self.start + range.start..self.start + range.end)
    }

    /// Where it starts, given whose it is.
    pub fn at(self, rank: usize) -> Place {
        self.area.at(rank, self.start)
    }
}

/// The part of `block` that is in `chunk`, which counts from the block's start.
pub fn clip(block: Range<usize>, chunk: &Range<usize>) -> Range<usize> {
    block.end.min(block.start + chunk.start)..block.end.min(block.start + chunk.end)
}
