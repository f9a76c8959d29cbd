//! Sets of ranks.

use std::ops::Range;

/// The set that holds only `rank`.
#[inline(always)]
pub fn only(rank: usize) -> Range<usize> {
    rank..rank + 1
}

/// `ranks` if `condition` holds, and otherwise the empty set.
#[inline(always)]
pub fn when(condition: bool, ranks: Range<usize>) -> Range<usize> {
    if condition { ranks } else { 0..0 }
}

/// The other ranks, starting after `rank`, so that not all ranks send to the same peer at once.
#[inline(always)]
pub fn others(rank: usize, size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
}
