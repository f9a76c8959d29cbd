//! The one-sided primitives as a collective algorithm calls them.
//!
//! An algorithm is a plain function over an [`Executor`]. It pushes: it puts data into its peers'
//! *inboxes*, signals, waits for their signals, and reduces or copies out of its own inbox. Its
//! control flow never depends on payload, so an executor may run each call at once, or record the
//! calls for a device or for the checker.
//!
//! Addresses and counters are relative to one collective call, so an algorithm does not know where
//! an inbox lives. Where peers map each other's memory it may be the sender's, so that one copy
//! serves every receiver. Otherwise each receiver has its own.

use std::ops::Range;

use crate::{Algorithm, Cause, Halted};

/// Entries in a rank's call queue. Each has a signature and an [`Area::Eager`] buffer of its own.
pub const QUEUE_DEPTH: usize = 8;

/// A rank starts call `n` only once every peer has posted call `n - RUN_AHEAD`. At half the queue's
/// depth, no entry is overwritten before every peer has compared it and read its eager buffer.
pub const RUN_AHEAD: usize = QUEUE_DEPTH / 2;

/// Chunks in [`Area::Slots`].
pub const SLOTS: usize = 6;

/// Bytes in a cache line. Shards are multiples of this, so that no two ranks write the same line.
pub const LINE: usize = 64;

/// Bytes in [`Area::Message`].
pub const MAX_MESSAGE: usize = 256 << 10;

/// A rank can send at least this many messages to another before that one waits for any.
pub const MESSAGES_AHEAD: usize = 2;

/// Bytes in [`Area::Scratch`]. Only the pages that a call touches take memory.
pub const SCRATCH: usize = 16 << 20;

/// Bytes in an eager buffer or a slot. Up to 64 ranks, a team's inboxes fit in 1 MiB a rank.
pub const fn chunk_capacity(ranks: usize) -> usize {
    768 * if ranks < 64 { 64 } else { ranks }
}

/// The rank whose memory holds the slots of `rank`, where inboxes are in their senders' memory.
#[inline(always)]
pub fn slot_home(rank: usize, size: usize, has_swapped: bool) -> usize {
    Some(rank ^ usize::from(has_swapped)).filter(|&partner| partner < size).unwrap_or(rank)
}

/// What the choice of algorithm depends on. It is the same on every rank of a host.
#[derive(Clone, Copy, Debug)]
pub struct Platform {
    /// Whether ranks outnumber their cores, so that each wait costs a context switch.
    pub oversubscribed: bool,
    /// Bytes in a core's first-level data cache.
    pub first_cache: usize,
    /// The algorithm that the settings ask for.
    pub forced: Option<Algorithm>,
}

/// The kinds of memory that an algorithm can address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Area {
    /// The caller's input. A peer's may be read once all ranks have published theirs.
    Input,
    /// The caller's output. A peer's may be written once all ranks have published theirs.
    Output,
    /// An inbox of one chunk that belongs to this call, and so is free when the call starts.
    Eager,
    /// An inbox of [`SLOTS`] chunks that all calls share. It is free once every peer has posted
    /// this call.
    Slots,
    /// The inbox for a rank on another host. It holds that rank's message until the next wait.
    Message,
    /// This rank's private memory, in a call that spans hosts.
    Scratch,
}

/// An address in an [`Area`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The owner of a buffer, or the sender that an inbox is for.
    pub rank: usize,
    /// The kind of memory.
    pub area: Area,
    /// Bytes from the start of the area.
    pub offset: usize,
}

impl Area {
    /// The place `offset` bytes into this area of `rank`.
    #[inline(always)]
    pub fn at(self, rank: usize, offset: usize) -> Place {
        Place { rank, area: self, offset }
    }
}

/// A copy to the same place in the inboxes of a set of ranks.
#[derive(Clone, Debug)]
pub struct Put {
    /// Where to read. If it is `target`, this forwards what a `reduce_copy` wrote there.
    pub source: Place,
    /// The place in each receiver's inbox.
    pub target: Place,
    /// The length.
    pub bytes: usize,
    /// The receivers. The caller's own rank is skipped.
    pub ranks: Range<usize>,
}

/// The value of a rank's counter in one call. Only that rank signals it, and it only grows.
pub type Stage = u32;

/// The first stage: the rank has posted the call's signature, its buffer descriptor and its
/// metadata.
pub const POSTED: Stage = 1;

/// The stage at which a rank has finished with the buffers that its peers published.
pub const DONE: Stage = POSTED + 1;

/// Between hosts the executor counts messages itself. This stands for the count's next value.
pub const NEXT_MESSAGE: Stage = 0;

/// What [`Executor::reduce_copy`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// Writes the one source to every target.
    Copy,
    /// Reduces the sources in order, and writes the result to every target.
    Reduce,
    /// Reduces the sources in order, and writes the result up to source `i` to target `i`.
    Prefix,
}

/// One rank's primitives, within one collective call.
///
/// Every call signals at least once. A wait skips the caller's own rank, and fails the team if a
/// rank that it waits for has posted another signature.
pub trait Executor {
    /// This rank, within the team.
    fn rank(&self) -> usize;

    /// The number of ranks in the team.
    fn size(&self) -> usize;

    /// Moves `bytes` in one pass. A target may be one of the sources, but not overlap one partly.
    fn reduce_copy(
        &mut self,
        how: Combine,
        sources: impl IntoIterator<Item = Place>,
        targets: impl IntoIterator<Item = Place>,
        bytes: usize,
    );

    /// Does the `puts`, and then raises this rank's counter to `stage` on `ranks`. A rank that sees
    /// the counter also sees everything that this rank did before. Within a host, all are
    /// signalled.
    fn put_signal(
        &mut self,
        puts: impl IntoIterator<Item = Put>,
        ranks: Range<usize>,
        stage: Stage,
    );

    /// Waits until the counters of all `ranks` have reached `stage`.
    fn wait_until_all(&mut self, ranks: Range<usize>, stage: Stage) -> Result<(), Halted>;

    /// Fails the team.
    fn fail(&mut self, cause: Cause) -> Halted;

    /// [`Self::reduce_copy`] with one source and one target. From a peer's input, it is a get.
    fn copy(&mut self, source: Place, target: Place, bytes: usize) {
        self.reduce_copy(Combine::Copy, [source], [target], bytes);
    }

    /// Puts that a later signal will cover. This default is for inboxes in the sender's memory.
    #[inline(always)]
    fn put(&mut self, puts: impl IntoIterator<Item = Put>) {
        for Put { source, target, bytes, .. } in puts {
            self.copy(source, target, bytes);
        }
    }

    /// [`Self::put_signal`] with no data, to every rank.
    #[inline(always)]
    fn signal(&mut self, stage: Stage) {
        self.put_signal([], 0..self.size(), stage);
    }

    /// Waits for any of `ranks` to reach `stage` and runs `body` for it, until all have been
    /// handled. A body only copies. This default, for a stream that has one order, waits for them
    /// all first.
    fn wait_until_any(
        &mut self,
        ranks: Range<usize>,
        stage: Stage,
        mut body: impl FnMut(&mut Self, usize),
    ) -> Result<(), Halted> {
        self.wait_until_all(ranks.clone(), stage)?;
        let me = self.rank();
        ranks.filter(|&rank| rank != me).for_each(|rank| body(self, rank));
        Ok(())
    }

    /// Sends a descriptor of the caller's `areas` with the first signal, so that peers can address
    /// them. It returns false, and sends none, unless peers can map them all.
    fn publish(&mut self, _areas: &[Area]) -> bool {
        false
    }

    /// Whether every rank has published its buffers. All must have been seen at [`POSTED`].
    fn all_published(&mut self) -> Result<bool, Halted> {
        Ok(false)
    }

    /// Sends up to `size + 2` numbers with the first signal. Only an alltoallv does, so an executor
    /// that is given even blocks alone needs neither this nor [`Self::metadata`].
    fn set_metadata(&mut self, _numbers: impl Iterator<Item = usize>) {}

    /// One of the numbers that `rank` sent. It must have been seen at [`POSTED`].
    fn metadata(&mut self, _rank: usize, _index: usize) -> Result<usize, Halted> {
        Err(Halted)
    }

    /// Lets the executor exchange the slots of ranks `2i` and `2i + 1`. Every rank calls it at the
    /// end of a call in which slots were last used by their readers.
    fn swap_slots(&mut self) {}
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
