//! The steps of which every collective is made.
//!
//! An algorithm is a plain function over [`Steps`]. Its control flow depends on ranks, sizes and
//! offers, never on payload, so a backend may run the steps at once or record them for later.

use std::ops::Range;

use crate::{Algorithm, Cause, Halted};

/// Calls that a rank's ring remembers. Each has a signature and a [`Area::Packet`] of its own.
pub const RING_DEPTH: usize = 8;

/// A rank starts call `n` only once every peer has posted call `n - RUN_AHEAD`. At half the ring,
/// no entry is overwritten before every peer has compared it and finished with its packet.
pub const RUN_AHEAD: usize = RING_DEPTH / 2;

/// Tiles in a rank's [`Area::Slots`].
pub const SLOTS: usize = 6;

/// Shares of a buffer are multiples of this, so that no two ranks write one cache line.
pub const LINE: usize = 64;

/// Bytes in a packet or a slot. Up to 64 ranks, all of a team's staging fits in 1 MiB a rank.
pub const fn tile_capacity(ranks: usize) -> usize {
    768 * if ranks < 64 { 64 } else { ranks }
}

/// What the choice of algorithm depends on. It is the same on every rank of a job.
#[derive(Clone, Copy, Debug)]
pub struct Platform {
    /// Whether ranks outnumber their cores, so that each wait costs a context switch.
    pub crowded: bool,
    /// Bytes in a core's first-level data cache.
    pub first_cache: usize,
    /// The algorithm that the settings ask for.
    pub forced: Option<Algorithm>,
}

/// The kinds of memory that steps name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// The caller's input. A peer's may be read once offers are accepted.
    Input,
    /// The caller's output. A peer's may be written once offers are accepted.
    Output,
    /// One tile that travels with this call's signature, and is free when the call starts.
    Packet,
    /// Tiles shared by all calls, free once every peer has posted this call.
    Slots,
}

/// A position in some rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Whose memory.
    pub rank: usize,
    /// Which part of it.
    pub area: Area,
    /// Bytes from the start of that part.
    pub offset: usize,
}

impl Area {
    /// The place `offset` bytes into this area of `rank`.
    #[inline(always)]
    pub fn at(self, rank: usize, offset: usize) -> Place {
        Place { rank, area: self, offset }
    }
}

/// How far a rank has come in one call. It only grows, and has one writer.
pub type Stage = u32;

/// The first stage: the rank has posted the call's signature, and its offer if it makes one.
pub const POSTED: Stage = 1;

/// The stage at which a rank has finished with the buffers that its peers offered.
pub const DONE: Stage = POSTED + 1;

/// What a step does with the bytes that it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// Writes the one source to every target.
    Copy,
    /// Reduces the sources in order, and writes the result to every target.
    Reduce,
    /// Reduces the sources in order, and writes the result up to source `i` to target `i`.
    Prefix,
}

/// One rank's side of one collective call.
///
/// Every call signals at least once. A wait checks the signature of each peer that it waits for,
/// and skips the caller's own rank.
pub trait Steps {
    /// This rank, within the team.
    fn rank(&self) -> usize;

    /// The number of ranks in the team.
    fn size(&self) -> usize;

    /// Offers `areas` to the peers with the first signal. If one of them is not symmetric memory,
    /// this offers nothing and returns false.
    fn offer(&mut self, areas: &[Area]) -> bool;

    /// Whether every rank made an offer. All must have been seen at [`POSTED`].
    fn accept_offers(&mut self) -> Result<bool, Halted>;

    /// Attaches up to `size + 2` numbers to the first signal.
    fn note(&mut self, numbers: impl Iterator<Item = usize>);

    /// One of the numbers that `rank` noted. It must have been seen at [`POSTED`].
    fn noted(&mut self, rank: usize, index: usize) -> Result<usize, Halted>;

    /// Moves `bytes` in one pass. A target may be one of the sources, but not overlap one partly.
    fn combine(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    );

    /// [`Self::combine`] with one source and one target.
    fn copy(&mut self, source: Place, target: Place, bytes: usize) {
        self.combine(Combine::Copy, [source], [target], bytes);
    }

    /// Advances this rank to `stage`. Whoever sees that also sees its earlier steps as complete.
    fn signal(&mut self, stage: Stage);

    /// Waits until all of `ranks` have reached `stage`.
    fn wait(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted>;

    /// Runs `body` for each of `ranks` as it reaches `stage`, in any order. Bodies only copy.
    ///
    /// A device, whose stream has one order, waits for them all first.
    fn each_arrival(
        &mut self,
        ranks: Range<usize>,
        stage: Stage,
        mut body: impl FnMut(&mut Self, usize),
    ) -> Result<(), Halted> {
        self.wait(ranks.clone(), stage)?;
        let me = self.rank();
        ranks.filter(|&rank| rank != me).for_each(|rank| body(self, rank));
        Ok(())
    }

    /// Ends a call in which every rank's slots were last used by their readers. All ranks call it.
    fn leave_slots(&mut self) {}

    /// Fails the team.
    fn fail(&mut self, cause: Cause) -> Halted;
}

/// The caller's memory in a collective.
#[derive(Debug)]
pub enum Buffers<'a> {
    /// An input and an output.
    Apart(&'a [u8], &'a mut [u8]),
    /// One buffer that serves as both.
    InPlace(&'a mut [u8]),
}

/// Where the input and the output lie within [`Buffers`], in bytes.
#[derive(Clone, Debug, Default)]
pub struct Extents {
    /// The bytes that the call reads.
    pub input: Range<usize>,
    /// The bytes that the call writes.
    pub output: Range<usize>,
}
