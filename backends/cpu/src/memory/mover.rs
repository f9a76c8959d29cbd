//! Runs the kernel over regions, on all of this rank's cores when they are large.

use std::sync::OnceLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use symcoll_core::steps::Combine;
use symcoll_kernels::{Kernel, LONG_COPY, Pass, Processor, Target, finish_streaming};

use super::Region;

/// Bytes in one thread's task: enough to dwarf the cost of waking it.
const TASK: usize = 256 << 10;

/// The cores and vector units that one rank works with.
pub struct Muscle {
    pub processor: Processor,
    threads: usize,
    /// Started by the first large pass. If threads cannot be had, the caller does all the work.
    pool: OnceLock<Option<ThreadPool>>,
}

/// A pass that rayon may share out.
struct Sendable<'a>(Pass<'a>);

// SAFETY: the tasks of a pass touch disjoint bytes, and all end before the caller goes on.
unsafe impl Sync for Sendable<'_> {}

impl Muscle {
    pub fn new(processor: Processor, threads: usize) -> Self {
        Self { processor, threads, pool: OnceLock::new() }
    }

    /// Copies between a caller's slice and memory that peers may be using.
    #[inline(always)]
    pub fn copy(&self, target: Region, source: Region) {
        match self.pool_for(source.len()) {
            None => target.copy_from(source),
            Some(pool) => {
                let (target, source) = (target.part(0, source.len()), source);
                let ends = [target, source].map(|region| region.start().expose_provenance());
                share_out(pool, source.len(), |start, end| {
                    // SAFETY: both regions outlive the tasks, and hold `start..end`.
                    let [target, source] = ends.map(|address| unsafe {
                        Region::from_raw(
                            std::ptr::with_exposed_provenance_mut(address + start),
                            end - start,
                        )
                    });
                    target.copy_from(source);
                });
            }
        }
    }

    #[inline(always)]
    fn pool_for(&self, bytes: usize) -> Option<&ThreadPool> {
        // A worker of the program's own pool would run its other jobs, under our locks, meanwhile.
        if bytes < 4 * TASK || self.threads == 1 || rayon::current_thread_index().is_some() {
            return None;
        }
        let builder = || ThreadPoolBuilder::new().thread_name(|_| "symcoll-kernel".into());
        self.pool.get_or_init(|| builder().num_threads(self.threads).build().ok()).as_ref()
    }
}

#[inline(never)]
fn share_out(pool: &ThreadPool, bytes: usize, task: impl Fn(usize, usize) + Sync) {
    let starts = (0..bytes.div_ceil(TASK)).into_par_iter().map(|index| index * TASK);
    pool.install(|| starts.for_each(|start| task(start, bytes.min(start + TASK))));
}

/// Where a target's cache lines are likely to be, which decides how they are best written.
#[derive(Clone, Copy, PartialEq)]
pub enum Lines {
    /// In this core's cache.
    Own,
    /// In another core's.
    Shared,
    /// In none, nor will they fit.
    Uncached,
}

/// Room for the addresses of one pass, so that a call allocates nothing.
pub struct Mover {
    sources: Box<[*const u8]>,
    targets: Box<[Target]>,
    echoes: Box<[*mut u8]>,
}

// SAFETY: the pointers mean something only while a `PassBuilder` borrows them.
unsafe impl Send for Mover {}

impl Mover {
    pub fn new(ranks: usize) -> Self {
        let nowhere = Target { address: std::ptr::null_mut(), streaming: false };
        Self {
            sources: vec![std::ptr::null(); ranks].into(),
            targets: vec![nowhere; ranks].into(),
            echoes: vec![std::ptr::null_mut(); ranks].into(),
        }
    }

    /// Starts to describe a pass over regions of `bytes` each.
    #[inline(always)]
    pub fn pass<'a>(&'a mut self, how: Combine, bytes: usize) -> PassBuilder<'a> {
        let Self { sources, targets, echoes } = self;
        let (sources, targets, echoes) =
            (List::new(sources), List::new(targets), List::new(echoes));
        PassBuilder { how, bytes, sources, targets, echoes }
    }
}

/// A pass whose sources, and then targets, are being listed.
pub struct PassBuilder<'a> {
    how: Combine,
    bytes: usize,
    sources: List<'a, *const u8>,
    targets: List<'a, Target>,
    echoes: List<'a, *mut u8>,
}

impl<'a> PassBuilder<'a> {
    #[inline(always)]
    pub fn source(&mut self, source: Region<'a>) {
        self.sources.push(source.part(0, self.bytes).start());
    }

    #[inline(always)]
    pub fn target(&mut self, target: Region<'a>, lines: Lines) {
        let address = target.part(0, self.bytes).start();
        // Lines that have just been read are here already, and a copy of them is no copy.
        let is_source = || self.sources.items().iter().any(|&source| source == address);
        match (self.how, lines) {
            (Combine::Copy, _) if is_source() => {}
            (_, Lines::Uncached) => self.targets.push(Target { address, streaming: !is_source() }),
            (Combine::Copy, _) => self.echoes.push(address),
            (Combine::Reduce, Lines::Shared) if self.bytes >= LONG_COPY && !is_source() => {
                self.echoes.push(address)
            }
            _ => self.targets.push(Target { address, streaming: false }),
        }
    }

    #[inline(always)]
    pub fn run(self, muscle: &Muscle, kernel: Kernel) {
        let (sources, targets, echoes) =
            (self.sources.items(), self.targets.items(), self.echoes.items());
        if targets.is_empty() && echoes.is_empty() {
            return;
        }
        let pass = Pass { how: self.how, sources, targets, echoes, start: 0, end: self.bytes };
        match muscle.pool_for(self.bytes) {
            // SAFETY: every region was checked to hold `bytes`, and is still borrowed.
            None => unsafe { kernel.run(muscle.processor, &pass) },
            Some(pool) => {
                let shared = &Sendable(pass);
                share_out(pool, self.bytes, move |start, end| {
                    // SAFETY: as above, and a task's bounds are whole elements.
                    unsafe { kernel.run(muscle.processor, &Pass { start, end, ..shared.0 }) };
                    finish_streaming();
                });
            }
        }
    }
}

/// A list in borrowed room. Unlike a `Vec` behind a reference, its length stays in a register.
struct List<'a, T> {
    room: &'a mut [T],
    length: usize,
}

impl<'a, T> List<'a, T> {
    #[inline(always)]
    fn new(room: &'a mut [T]) -> Self {
        Self { room, length: 0 }
    }

    #[inline(always)]
    fn push(&mut self, item: T) {
        self.room[self.length] = item;
        self.length += 1;
    }

    #[inline(always)]
    fn items(&self) -> &[T] {
        &self.room[..self.length]
    }
}
