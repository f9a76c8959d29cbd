//! The one rule for a collective whose input and output overlap.
//!
//! Rust's borrows rule overlaps out for a [`Team`](crate::Team). Device slices, C pointers and
//! Python arrays can overlap, and all go through here.

use std::ops::Range;

use symcoll_core::CallKind;

use crate::{Collective, DType, Error};

/// How a collective's input and output lie in memory.
pub(crate) enum Overlap {
    /// They share no byte.
    Disjoint,
    /// As NCCL defines it: they are the same, or the shorter is this rank's block of the longer.
    InPlace,
    /// They share bytes in any other way.
    Partial,
}

impl Overlap {
    /// Classifies the address ranges that `rank` has passed, in a team of `size`.
    #[inline(always)]
    pub fn of(
        collective: Collective,
        dtype: DType,
        [input, output]: [Range<u64>; 2],
        rank: usize,
        size: usize,
    ) -> Self {
        use Collective::*;
        if input.start.max(output.start) >= input.end.min(output.end) {
            return Self::Disjoint;
        }
        let is_in_place = match collective {
            Allreduce(_) | Scan(_) | Reduce { .. } | Broadcast { .. } | Alltoall => input == output,
            Alltoallv { send, receive } => input == output && send == receive,
            _ => {
                let shift = dtype.size().trailing_zeros();
                let (read, written) = (
                    (input.end - input.start) as usize >> shift,
                    (output.end - output.start) as usize >> shift,
                );
                let (whole, block) = if read > written { (input, output) } else { (output, input) };
                matches!(collective.needs(read.min(written), rank, size), Ok(needs)
    if (needs.input, needs.output) == (Some(read), Some(written))
        && block.start == whole.start + ((needs.inner as u64) << shift))
            }
        };
        if is_in_place { Self::InPlace } else { Self::Partial }
    }

    /// The error for [`Self::Partial`].
    #[cold]
    pub fn error(kind: CallKind) -> Error {
        Error::Invalid(format!("{kind}: the input and the output overlap, but not as in place"))
    }
}
