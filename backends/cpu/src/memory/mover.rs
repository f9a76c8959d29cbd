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
    processor: Processor,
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
        if bytes < 4 * TASK || self.threads == 1 {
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

// SAFETY: the pointers mean something only within one call of `combine`.
unsafe impl Send for Mover {}

impl Mover {
    pub fn new(ranks: usize) -> Self {
        let nowhere = Target { address: std::ptr::null_mut(), streaming: false };
        Self {
            sources: vec![std::ptr::null(); ranks].into(),
            targets: vec![nowhere; ranks + 1].into(), echoes: vec![std::ptr::null_mut(); ranks + 1].into(),
        }
    }

    /// Runs one pass over regions of `bytes` each.
    #[inline(always)]
    pub fn combine<'a>(
        &mut self,
        muscle: &Muscle,
        (kernel, how): (Kernel, Combine),
        sources: impl Iterator<Item = Region<'a>>,
        targets: impl Iterator<Item = (Region<'a>, Lines)>,
        bytes: usize,
    ) {
        let (mut source_count, mut target_count, mut echo_count) = (0, 0, 0);
        for source in sources {
            self.sources[source_count] = source.part(0, bytes).start();
            source_count += 1;
        }
        let sources = &self.sources[..source_count];
        for (target, lines) in targets {
            let address = target.part(0, bytes).start();
            // Lines that have just been read are here already, and a copy of them is no copy.
            let is_source = || sources.contains(&address.cast_const());
            let is_echo = match how {
                Combine::Copy if is_source() => continue,
                Combine::Copy => lines != Lines::Uncached,
                Combine::Reduce => lines == Lines::Shared && bytes >= LONG_COPY && !is_source(),
                Combine::Prefix => false,
            };
            if is_echo {
                self.echoes[echo_count] = address;
                echo_count += 1;
            } else {
                let streaming = lines == Lines::Uncached && !is_source();
                self.targets[target_count] = Target { address, streaming };
                target_count += 1;
            }
        }
        if target_count + echo_count == 0 {
            return;
        }
        let (targets, echoes) = (&self.targets[..target_count], &self.echoes[..echo_count]);
        let pass = Pass { how, sources, targets, echoes, start: 0, end: bytes };
        match muscle.pool_for(bytes) {
            // SAFETY: every region was just checked to hold `bytes`.
            None => unsafe { kernel.run(muscle.processor, &pass) },
            Some(pool) => {
                let shared = &Sendable(pass);
                share_out(pool, bytes, move |start, end| {
                    // SAFETY: as above, and a task's bounds are whole elements.
                    unsafe { kernel.run(muscle.processor, &Pass { start, end, ..shared.0 }) };
                    finish_streaming();
                });
            }
        }
    }
}
