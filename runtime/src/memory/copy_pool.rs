//! Spreads a large copy or reduction over this rank's cores.

use std::sync::OnceLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use symcoll_kernels::Processor;

use super::{Region, Source};

/// Bytes in one thread's task: enough to dwarf the cost of waking it.
const TASK_BYTES: usize = 256 << 10;

/// The cores and vector units that one rank copies with.
pub struct CopyPool {
    /// The SIMD instruction set to use.
    pub processor: Processor,
    threads: usize,
    /// Started by the first large pass. If threads cannot be started, the caller does all the work.
    pool: OnceLock<Option<ThreadPool>>,
}

impl CopyPool {
    pub(crate) fn new(processor: Processor, threads: usize) -> Self {
        Self { processor, threads, pool: OnceLock::new() }
    }

    /// Copies between a caller's slice and memory that peers may be using.
    #[inline(always)]
    pub fn copy(&self, target: Region, source: Source) {
        if !self.should_split(source.len()) {
            return target.copy_from(source);
        }
        let bases = [target.part(0, source.len()).start(), source.start()];
        let bases = bases.map(<*mut u8>::expose_provenance);
        self.split(source.len(), |start, end| {
            // SAFETY: both regions outlive the tasks, and hold `start..end`.
            let [target, source] = bases.map(|address| unsafe {
                Region::from_raw(
                    std::ptr::with_exposed_provenance_mut(address + start),
                    end - start,
                )
            });
            target.copy_from(source.source());
        });
    }

    /// Whether a pass over `bytes` should be [`Self::split`].
    #[inline(always)]
    pub fn should_split(&self, bytes: usize) -> bool {
        // A rayon worker stays serial: while it waited, it would steal the program's jobs with
        // symcoll's locks held.
        bytes >= 4 * TASK_BYTES && self.threads > 1 && rayon::current_thread_index().is_none()
    }

    /// Calls `task` with the start and end of each part of `bytes`, in parallel.
    #[inline(never)]
    pub fn split(&self, bytes: usize, task: impl Fn(usize, usize) + Sync) {
        let builder = || ThreadPoolBuilder::new().thread_name(|_| "symcoll-kernel".into());
        let pool = self.pool.get_or_init(|| builder().num_threads(self.threads).build().ok());
        let Some(pool) = pool else { return task(0, bytes) };
        let starts =
            (0..bytes.div_ceil(TASK_BYTES)).into_par_iter().map(|index| index * TASK_BYTES);
        pool.install(|| starts.for_each(|start| task(start, bytes.min(start + TASK_BYTES))));
    }
}
