//! The one table that chooses how a collective runs.

use symcoll_core::steps::{LINE, Platform, tile_capacity};
use symcoll_core::{Algorithm, CallKind};

use crate::Call;

/// How to run one call.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Whether to try [`Algorithm::Direct`]. It runs only if every rank does, on symmetric memory.
    pub direct: bool,
    /// Whether a staged reduction is [`Algorithm::TwoShot`].
    pub two_shot: bool,
    /// Bytes that a rank stages in one round.
    pub tile: usize,
    /// The part of a tile that is for one peer, where each gets different data.
    pub piece: usize,
}

/// The thresholds of one team, in bytes of [`Call::bytes`].
#[derive(Clone, Copy, Debug)]
pub struct Table {
    /// Above this, a rank that sends the same data to all does better not to stage it.
    direct_shared: usize,
    /// The same, where each peer gets different data.
    direct_personal: usize,
    /// Above this, a reduction's ranks do better to share out the work.
    two_shot: usize,
    forced: Option<Algorithm>,
    tile: usize,
    piece: usize,
}

impl Table {
    /// The table of a team of `size` ranks.
    pub fn new(platform: Platform, size: usize) -> Self {
        // Going direct or two-shot costs one more meeting. This is what can be copied in that time.
        let meeting = platform.first_cache / if platform.crowded { 1 } else { 8 };
        let peers = (size - 1).max(1);
        // A tile that stays in the first-level cache pipelines best, unless rounds are dear.
        let tile = match platform.crowded {
            true => tile_capacity(size),
            false => (platform.first_cache / 3 * peers).clamp(size * LINE, tile_capacity(size)),
        };
        Self {
            direct_shared: meeting,
            direct_personal: meeting / peers,
            two_shot: if size > 2 { meeting / (size - 2) } else { usize::MAX },
            forced: platform.forced,
            tile: tile / LINE * LINE,
            piece: tile / peers / LINE * LINE,
        }
    }

    /// The plan for `call`.
    #[inline(always)]
    pub fn plan(&self, call: &Call) -> Plan {
        let kind = call.collective.kind();
        let (direct, two_shot) = match self.forced {
            Some(forced) => (forced == Algorithm::Direct, forced == Algorithm::TwoShot),
            None => (call.bytes > self.direct_above(kind), call.bytes > self.two_shot),
        };
        // Only ranks that swap their blocks in place would overwrite what a peer has yet to read.
        let swaps = call.in_place && matches!(kind, CallKind::Alltoall | CallKind::Alltoallv);
        // Its counts are known only after a first meeting, and then direct is never slower.
        let direct = direct || (kind == CallKind::Alltoallv && self.forced.is_none());
        Plan { direct: direct && !swaps, two_shot, tile: self.tile, piece: self.piece }
    }

    /// See [`Plan::tile`] and [`Plan::piece`].
    pub(crate) fn tile_and_piece(&self) -> (usize, usize) {
        (self.tile, self.piece)
    }

    /// The sizes, in bytes of a buffer or of a block, at which some choice changes.
    pub fn thresholds(&self) -> impl Iterator<Item = usize> {
        let all = [self.direct_shared, self.direct_personal, self.two_shot, self.tile, self.piece];
        all.into_iter().filter(|&bytes| bytes < usize::MAX)
    }

    #[inline(always)]
    fn direct_above(&self, kind: CallKind) -> usize {
        use CallKind::*;
        match kind {
            Allreduce | Reduce | Scan => self.direct_shared.min(self.two_shot),
            Broadcast | Allgather | Allgatherv | Gather => self.direct_shared,
            Alltoall | Alltoallv | ReduceScatter | ReduceScatterv | Scatter => self.direct_personal,
            Barrier | Buffer | Window | Split | Refused => usize::MAX,
        }
    }
}
