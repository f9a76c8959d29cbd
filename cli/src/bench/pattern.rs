//! The data of a benchmark: what is written and read while timing, and what is verified.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use symcoll::{DType, Op};
use symcoll_core::reference::{self, Order};

/// Elements after which a pattern repeats. It is prime, so a misplaced chunk or block does not match.
const PERIOD: usize = 1021;

/// A periodic sequence of elements, so that a buffer of any size is verified without a second copy.
pub struct Pattern {
    dtype: DType,
    /// Two periods, so that one whole period starts at every phase.
    bytes: Vec<u8>,
}

impl Pattern {
    /// The input of `rank`: small whole numbers, which depend on the rank and on the position.
    pub fn input(dtype: DType, rank: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        let period = reference::encode(dtype, (0..PERIOD).map(|_| random.u8(1..=15).into()));
        Self { dtype, bytes: period.repeat(2) }
    }

    /// The reduction of the inputs of `ranks`. Without an operator there is one rank.
    pub fn result(dtype: DType, op: Option<Op>, ranks: Range<usize>, order: &Order) -> Self {
        let Some(op) = op else { return Self::input(dtype, ranks.start) };
        let inputs = Vec::from_iter(ranks.map(|rank| Self::input(dtype, rank).bytes));
        let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
        Self { dtype, bytes: reference::reduce_in(order, dtype, op, &inputs) }
    }

    pub fn write(&self, buffer: &mut [u8]) {
        for chunk in buffer.chunks_mut(self.bytes.len()) {
            chunk.copy_from_slice(&self.bytes[..chunk.len()]);
        }
    }

    /// How many elements of `buffer` differ from the pattern, taken from byte `offset` on.
    pub fn count_wrong(&self, buffer: &[u8], offset: usize) -> usize {
        let period = self.bytes.len() / 2;
        let expected = &self.bytes[offset % period..];
        let wrong = |part: &[u8]| reference::differences(self.dtype, part, &expected[..part.len()]);
        buffer.chunks(period).map(wrong).sum()
    }
}

/// Writes and reads whole buffers with the widest vectors, as a compute kernel would.
pub struct Toucher {
    level: Level,
    /// The values to write, in turn, each repeated to fill a word.
    words: [u64; 7],
}

impl Toucher {
    pub fn new(dtype: DType, rank: usize) -> Self {
        let word = |turn: usize| {
            let elements = std::iter::repeat_n((rank + turn) as f64, 8 / dtype.size());
            bytemuck::pod_read_unaligned(&reference::encode(dtype, elements))
        };
        Self { level: Level::new(), words: std::array::from_fn(word) }
    }

    pub fn write(&self, buffer: &mut [u8], turn: usize) {
        let word = self.words[turn % self.words.len()].to_ne_bytes();
        let (words, rest) = buffer.as_chunks_mut();
        dispatch!(self.level, _ => words.iter_mut().for_each(|each| *each = word));
        rest.iter_mut().zip(word).for_each(|(each, byte)| *each = byte);
    }

    pub fn read(&self, buffer: &[u8]) {
        let (words, rest) = buffer.as_chunks();
        let sum = dispatch!(self.level, _ => words.iter().fold(0u64, |sum, &word| sum.wrapping_add(u64::from_ne_bytes(word))));
        std::hint::black_box((sum, rest.iter().fold(0, |sum, byte| sum ^ byte)));
    }
}
