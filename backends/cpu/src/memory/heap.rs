//! The symmetric heap: every rank's arena, mapped segment by segment as it comes into use.
//!
//! In the file, the ranks' copies of one segment lie side by side, so the file is only as long as
//! the largest segment in use demands. Below the first segment is the job's roster.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rustix::param::page_size;
use symcoll_core::arena::{Arena, SEGMENTS, segment_of, segment_range};
use symcoll_core::limits::MAX_ALLOCATION;
use symcoll_core::{Error, Result, lock};

use super::{Mapping, Region, Releases, SharedFile, fork};
use crate::host;

/// Pages are committed this many bytes at a time, with a look at what the host has left between.
const COMMIT_STEP: usize = 32 << 20;

/// Below this many bytes, looking would take longer than committing.
const CHECKED: usize = 2 << 20;

pub struct Heap {
    file: Arc<SharedFile>,
    /// Its seat in the job. So is every other rank here.
    rank: usize,
    /// What messages call it.
    world_rank: usize,
    limit: Option<usize>,
    generation: u32,
    /// By rank, then by segment.
    segments: Vec<[OnceLock<Mapping>; SEGMENTS]>,
    books: Mutex<Books>,
    has_detached: AtomicBool,
    has_ended: HasEnded,
}

/// Whether a rank of the job has ended.
type HasEnded = Box<dyn Fn(usize) -> bool + Send + Sync>;

#[derive(Default)]
struct Books {
    arena: Arena,
    /// Blocks that this rank has dropped, and some peer has not, each with its members' job ranks.
    dropped: Vec<(Range<usize>, Vec<usize>)>,
    /// Pages that are private to this process for good.
    detached: Vec<Range<usize>>,
}

/// This rank's part of an allocation that its peers have yet to agree to.
///
/// Once they know its offset they may write there, so only [`Self::cancel`] frees it.
pub struct Reservation {
    pub(super) heap: Arc<Heap>,
    pub(super) range: Range<usize>,
    pub(super) bytes: usize,
}

impl Reservation {
    /// Where it lies in this rank's heap. It is never zero.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// Frees a reservation that no peer will use.
    pub fn cancel(self) {
        self.heap.free(&mut self.heap.books(), self.range.clone());
    }
}

impl Heap {
    pub fn new(
        file: Arc<SharedFile>,
        (rank, world_rank): (usize, usize),
        size: usize,
        limit: Option<usize>,
        has_ended: HasEnded,
    ) -> Self {
        let segments = (0..size).map(|_| Default::default()).collect();
        let (books, has_detached) = Default::default();
        Self {
            file,
            rank,
            world_rank,
            limit,
            generation: fork::generation(),
            segments,
            books,
            has_detached,
            has_ended,
        }
    }

    /// Whether this process is a forked child of the one that joined the job.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    /// Sets aside `bytes` of zeroed pages, as `members` ranks of this host are each doing.
    pub fn reserve(self: &Arc<Self>, bytes: usize, members: usize) -> Result<Reservation> {
        let refuse = |reason: &dyn std::fmt::Display| {
            let rank = self.world_rank;
            Error::Exhausted(format!(
                "rank {rank} needs {bytes} bytes of symmetric memory: {reason}"
            ))
        };
        if bytes > MAX_ALLOCATION {
            return Err(refuse(&format_args!("one allocation holds {MAX_ALLOCATION} at most")));
        }
        let length = (bytes + size_of::<Releases>()).next_multiple_of(page_size());
        let range = {
            let mut books = self.books();
            self.reclaim(&mut books);
            let used = books.arena.used();
            if let Some(limit) = self.limit.filter(|&limit| used + length > limit) {
                return Err(refuse(&format_args!(
                    "SYMCOLL_MEMORY_LIMIT is {limit}, and {used} are in use"
                )));
            }

            books.arena.allocate(length).ok_or_else(|| refuse(&"its heap is full"))?
        };
        let reservation = Reservation { heap: Arc::clone(self), range, bytes };
        match self.commit(reservation.range.clone(), members) {
            Ok(()) => Ok(reservation),
            Err(error) => {
                reservation.cancel();
                Err(refuse(&error))
            }
        }
    }

    /// The bytes at `range` in the heap of `rank`, which are mapped now if they were not.
    #[inline]
    pub fn region(&self, rank: usize, range: Range<usize>) -> io::Result<Region<'_>> {
        let (mapping, part) = self.mapping(rank, range)?;
        Ok(mapping.region().part(part.start, part.len()))
    }

    /// Where `region` lies in this rank's heap, if it does and peers see the same pages.
    #[inline]
    pub fn locate(&self, region: Region) -> Option<usize> {
        let offset = self.offset_of(region)?;
        let overlaps =
            |pages: &Range<usize>| pages.start < offset + region.len() && offset < pages.end;
        let is_detached =
            self.has_detached.load(SeqCst) && self.books().detached.iter().any(overlaps);
        (!is_detached).then_some(offset)
    }

    /// Puts the pages under `region` out of every peer's reach, for good.
    pub fn detach(&self, region: Region) -> io::Result<()> {
        let Some(offset) = self.offset_of(region) else { return Ok(()) };
        let page = page_size();
        let pages = offset / page * page..(offset + region.len()).next_multiple_of(page);
        let mut books = self.books();
        self.has_detached.store(true, SeqCst);
        // Mapping a private page again would bring back what peers have written since.
        let is_shared = |at: &usize| !books.detached.iter().any(|done| done.contains(at));
        let fresh: Vec<_> = pages.step_by(page).filter(is_shared).collect();
        for run in fresh.chunk_by(|a, b| a + page == *b) {
            let run = run[0]..run[0] + run.len() * page;
            let (mapping, part) = self.mapping(self.rank, run.clone())?;
            mapping.detach(part)?;
            books.detached.push(run);
        }
        Ok(())
    }

    /// Gives up this rank's hold on a block, whose parts are each a job rank and a range. The last
    /// member to do so frees a part's pages, and its owner reuses the offsets when it next looks.
    pub(super) fn release(&self, parts: &[(usize, Range<usize>)]) {
        let Some(own) = parts.iter().position(|part| part.0 == self.rank) else { return };
        for (rank, range) in parts {
            let discard = || {
                drop(self.file.discard(self.in_file(*rank, range.start..range.end - page_size())))
            };
            self.releases(*rank, range)
                .into_iter()
                .for_each(|releases| releases.add(own, parts.len(), discard));
        }
        let mut books = self.books();
        books.dropped.push((parts[own].1.clone(), parts.iter().map(|part| part.0).collect()));
        self.reclaim(&mut books);
    }

    fn releases(&self, rank: usize, block: &Range<usize>) -> io::Result<&Releases> {
        Ok(self.region(rank, block.end - size_of::<Releases>()..block.end)?.get(0))
    }

    fn reclaim(&self, books: &mut Books) {
        let is_released = |(block, members): &mut (Range<usize>, Vec<usize>)| {
            let has_ended = |member: usize| (self.has_ended)(members[member]);
            self.releases(self.rank, block)
                .is_ok_and(|releases| releases.is_complete(members.len(), has_ended))
        };
        for (block, _) in Vec::from_iter(books.dropped.extract_if(.., is_released)) {
            self.free(books, block);
        }
    }

    fn free(&self, books: &mut Books, block: Range<usize>) {
        let is_detached = books.detached.iter().any(|pages| block.contains(&pages.start));
        // Discarding is what makes the next allocation zero.
        if self.file.discard(self.in_file(self.rank, block.clone())).is_ok() && !is_detached {
            books.arena.free(block);
        }
    }

    /// The kernel would answer too large a demand by killing a process, so this asks first.
    fn commit(&self, range: Range<usize>, members: usize) -> io::Result<()> {
        for start in range.clone().step_by(COMMIT_STEP) {
            let step = start..range.end.min(start + COMMIT_STEP);
            if range.len() >= CHECKED {
                host::memory::check(
                    range.len() * members,
                    range.end - start + step.len() * members,
                )?;
            }
            self.file.commit(self.in_file(self.rank, step))?;
        }
        Ok(())
    }

    /// The mapping that holds `range`, and the range within it.
    #[inline]
    pub(super) fn mapping(
        &self,
        rank: usize,
        range: Range<usize>,
    ) -> io::Result<(&Mapping, Range<usize>)> {
        let segment = segment_of(range.start).ok_or(io::ErrorKind::InvalidInput)?;
        let (cell, offsets) = (&self.segments[rank][segment], segment_range(segment));
        let mapping = match cell.get() {
            Some(mapping) => mapping,
            None => {
                let mapping = Mapping::new(&self.file, self.in_file(rank, offsets.clone()))?;
                cell.get_or_init(|| mapping)
            }
        };
        Ok((mapping, range.start - offsets.start..range.end - offsets.start))
    }

    #[inline]
    fn offset_of(&self, region: Region) -> Option<usize> {
        self.segments[self.rank].iter().enumerate().find_map(|(segment, mapping)| {
            let mapped = mapping.get()?.region();
            let within = region.start().addr().wrapping_sub(mapped.start().addr());
            (within < mapped.len()).then(|| segment_range(segment).start + within)
        })
    }

    fn in_file(&self, rank: usize, range: Range<usize>) -> Range<usize> {
        let segment = segment_range(segment_of(range.start).unwrap_or(0));
        let shift = segment.len() * (self.segments.len() + rank) - segment.start;
        range.start + shift..range.end + shift
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }
}
