//! How a buffer divides among ranks, and a block into chunks. All sizes are in bytes.

use std::ops::Range;

use symcoll_core::executor::LINE;

/// A buffer that holds one block for each rank, in rank order.
pub trait Blocks {
    /// The block of `rank`.
    fn of(&self, rank: usize) -> Range<usize>;

    /// The size of the largest block.
    fn longest(&self) -> usize;
}

/// Blocks that all have this size.
pub struct Even(pub usize);

impl Blocks for Even {
    #[inline(always)]
    fn of(&self, rank: usize) -> Range<usize> {
        rank * self.0..(rank + 1) * self.0
    }

    #[inline(always)]
    fn longest(&self) -> usize {
        self.0
    }
}

/// One block of this size, whichever rank it comes from.
pub struct Whole(pub usize);

impl Blocks for Whole {
    #[inline(always)]
    fn of(&self, _: usize) -> Range<usize> {
        0..self.0
    }

    #[inline(always)]
    fn longest(&self) -> usize {
        self.0
    }
}

/// Blocks of any sizes.
pub struct Uneven {
    /// Where each block starts, and then where the last one ends.
    pub bounds: Vec<usize>,
}

impl Uneven {
    pub fn new(counts: &[usize], element: usize) -> Self {
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * element;
            Some(*end)
        });
        Self { bounds: std::iter::once(0).chain(ends).collect() }
    }
}

impl Blocks for Uneven {
    fn of(&self, rank: usize) -> Range<usize> {
        self.bounds[rank]..self.bounds[rank + 1]
    }

    fn longest(&self) -> usize {
        self.bounds.windows(2).map(|bounds| bounds[1] - bounds[0]).max().unwrap_or(0)
    }
}

/// Part `index` of `whole`, cut into parts of `length`. Past the end, parts are empty.
#[inline(always)]
pub fn nth_part(whole: Range<usize>, length: usize, index: usize) -> Range<usize> {
    let start = whole.end.min(whole.start + index * length);
    start..whole.end.min(start + length)
}

/// The size of each shard, if `bytes` are divided among `ranks` in whole cache lines.
#[inline(always)]
pub fn shard_length(bytes: usize, ranks: usize) -> usize {
    bytes.div_ceil(ranks).next_multiple_of(LINE)
}
