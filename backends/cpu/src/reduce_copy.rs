//! Builds the arguments of the reduce-copy kernel, and runs it. A *pass* is one run of the kernel.

use symcoll_collectives::hierarchical::Convert;
use symcoll_core::executor::Combine;
use symcoll_core::{DType, Op};
use symcoll_kernels::{
    Kernel, LONG_COPY, Pass, Processor, Target, finish, finish_streaming, widen_input,
};
use symcoll_runtime::memory::{CopyPool, Region, Source};

/// A pass that several threads may work on.
struct Sendable<'a>(Pass<'a>);

// SAFETY: the tasks of a pass touch disjoint bytes, and all end before the caller goes on.
unsafe impl Sync for Sendable<'_> {}

/// Where a target's cache lines are likely to be, which decides how they are best written.
#[derive(Clone, Copy, PartialEq)]
pub enum CacheHint {
    /// In this core's cache.
    Own,
    /// In another core's.
    Shared,
    /// In no cache, and the buffer is too large to fit in one.
    Uncached,
}

/// Preallocated lists for the addresses of one pass, so that a call allocates nothing.
pub struct ReduceCopyArguments {
    sources: Box<[*const u8]>,
    targets: Box<[Target]>,
    copy_targets: Box<[*mut u8]>,
}

// SAFETY: the pointers mean something only while a `PassBuilder` borrows them.
unsafe impl Send for ReduceCopyArguments {}

impl ReduceCopyArguments {
    pub fn new(ranks: usize) -> Self {
        let nowhere = Target { address: std::ptr::null_mut(), streaming: false };
        Self {
            sources: vec![std::ptr::null(); ranks].into(),
            targets: vec![nowhere; ranks].into(),
            copy_targets: vec![std::ptr::null_mut(); ranks].into(),
        }
    }

    /// Starts to describe a pass over regions of `bytes` each.
    #[inline(always)]
    pub fn pass<'a>(&'a mut self, how: Combine, bytes: usize) -> PassBuilder<'a> {
        let Self { sources, targets, copy_targets } = self;
        let (sources, targets, copy_targets) =
            (List::new(sources), List::new(targets), List::new(copy_targets));
        PassBuilder { how, bytes, sources, targets, copy_targets }
    }
}

/// A pass whose sources, and then targets, are being listed.
pub struct PassBuilder<'a> {
    how: Combine,
    bytes: usize,
    sources: List<'a, *const u8>,
    targets: List<'a, Target>,
    copy_targets: List<'a, *mut u8>,
}

impl<'a> PassBuilder<'a> {
    #[inline(always)]
    pub fn source(&mut self, source: Source<'a>) {
        self.sources.push(source.part(0, self.bytes).start());
    }

    #[inline(always)]
    pub fn target(&mut self, target: Region<'a>, hint: CacheHint) {
        let address = target.part(0, self.bytes).start();
        // A target that is also a source is in this core's cache already. A copy onto itself is
        // skipped.
        let is_source = || self.sources.items().iter().any(|&source| source == address);
        match (self.how, hint) {
            (Combine::Copy, _) if is_source() => {}
            (_, CacheHint::Uncached) => {
                self.targets.push(Target { address, streaming: !is_source() })
            }
            (Combine::Copy, _) => self.copy_targets.push(address),
            (Combine::Reduce, CacheHint::Shared) if self.bytes >= LONG_COPY && !is_source() => {
                self.copy_targets.push(address)
            }
            _ => self.targets.push(Target { address, streaming: false }),
        }
    }

    #[inline(always)]
    pub fn run(self, copy_pool: &CopyPool, kernel: Kernel) {
        let (sources, targets, copy_targets) =
            (self.sources.items(), self.targets.items(), self.copy_targets.items());
        if targets.is_empty() && copy_targets.is_empty() {
            return;
        }
        let pass =
            Pass { how: self.how, sources, targets, copy_targets, start: 0, end: self.bytes };
        if !copy_pool.should_split(self.bytes) {
            // SAFETY: every region was checked to hold `bytes`, and is still borrowed.
            return unsafe { kernel.run(copy_pool.processor, &pass) };
        }
        let shared = &Sendable(pass);
        copy_pool.split(self.bytes, move |start, end| {
            // SAFETY: as above, and a task's bounds are whole elements.
            unsafe { kernel.run(copy_pool.processor, &Pass { start, end, ..shared.0 }) };
            finish_streaming();
        });
    }
}

/// Converts between a reduction's elements and its accumulators.
pub fn convert(
    processor: Processor,
    reduction @ (dtype, op): (DType, Op),
    how: Convert,
    source: Source,
    target: Region,
) {
    let (width, from, to) = (op.accumulator(dtype).1, source.start(), target.start());
    let [narrow, wide] = if how == Convert::Widen {
        [source.len(), target.len()]
    } else {
        [target.len(), source.len()]
    };
    assert!(narrow * width <= wide);
    let count = narrow / dtype.size();
    match how {
        // SAFETY: both regions hold `count` elements.
        Convert::Widen => unsafe { widen_input(processor, reduction, from, to, count) },
        Convert::Finish(_) if op != Op::Avg && width == 1 && from == to => {}
        Convert::Finish(_) if op != Op::Avg && width == 1 => {
            target.copy_from(source.part(0, narrow))
        }
        // SAFETY: as above.
        Convert::Finish(inputs) => unsafe { finish(processor, reduction, inputs, from, to, count) },
    }
}

/// A list in borrowed storage. Unlike a `Vec` behind a reference, its length stays in a register.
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
