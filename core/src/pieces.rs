//! The memory that a collective across hosts names.

use std::ops::Range;

/// Bytes in the longest message between hosts.
pub const MAX_MESSAGE: usize = 256 << 10;

/// How many messages one rank can send to another, at least, before that one receives any.
pub const MESSAGES_AHEAD: usize = 2;

/// Bytes of [`Store::Scratch`]. Only those that a call uses take memory.
pub const SCRATCH: usize = 16 << 20;

/// One of a rank's own buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named for its buffer")]
pub enum Store {
    Input,
    Output,
    Scratch,
}

/// Some bytes of a [`Store`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named for its meaning")]
pub struct Piece {
    pub store: Store,
    pub start: usize,
    pub bytes: usize,
}

impl Store {
    /// The piece at `range`.
    pub fn piece(self, range: Range<usize>) -> Piece {
        Piece { store: self, start: range.start, bytes: range.len() }
    }
}

impl Piece {
    /// No bytes.
    pub const NONE: Self = Self { store: Store::Scratch, start: 0, bytes: 0 };

    /// The bytes at `range` within it.
    pub fn part(self, range: Range<usize>) -> Self {
        self.store.piece(self.start + range.start..self.start + range.end)
    }
}
