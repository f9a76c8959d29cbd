//! Pages of the program's own, such as its global variables, made into one part of a block.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use nix::sys::mman::MapFlags;
use symcoll_core::{Error, Result};

use super::snapshot::{Snapshot, region};
use super::{Block, fork};

/// Pages turn private this many bytes at a time, so that they never take twice their memory.
const STEP: usize = 32 << 20;

/// Keeps some of the program's pages symmetric. Dropping it moves their contents back to private
/// memory, and leaves zeros in the window.
pub struct Overlay {
    pages: Range<usize>,
    block: Arc<Block>,
    local_rank: usize,
}

impl Overlay {
    /// # Safety
    ///
    /// The pages must stay writable memory that peers may write too, and no other thread may write
    /// them during this call or the drop.
    pub unsafe fn new(block: Arc<Block>, local_rank: usize, pages: Range<usize>) -> Result<Self> {
        if !(pages.start | pages.end).is_multiple_of(rustix::param::page_size())
            || pages.len() > block.bytes()
        {
            return Err(Error::Invalid(format!(
                "{pages:#x?} is not whole pages that fit in the window"
            )));
        }
        let refused = |error: io::Error| {
            Error::Exhausted(format!("cannot share {} bytes: {error}", pages.len()))
        };
        let (mapping, start) = block.mapping(local_rank).map_err(refused)?;
        // This library's own statics may be among the pages, so nothing comes between the two
        // steps.
        // SAFETY: the caller guarantees the pages, which keep their contents.
        unsafe {
            block.region(local_rank).part(0, pages.len()).copy_from(region(&pages));
            mapping
                .map(pages.start, start..start + pages.len(), MapFlags::MAP_SHARED)
                .map_err(refused)?;
        }
        block.conceal(local_rank);
        fork::watch(pages.clone(), fork::Pages::Overlay);
        Ok(Self { pages, block, local_rank })
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        fork::forget(self.pages.start);
        for start in self.pages.clone().step_by(STEP) {
            let step = start..self.pages.end.min(start + STEP);
            let shared =
                self.block.region(self.local_rank).part(start - self.pages.start, step.len());
            // SAFETY: the pages are this overlay's, and the block's bytes may change at any time.
            unsafe {
                if Snapshot::of(&step).and_then(|snapshot| snapshot.replace()).is_err() {
                    // The rest stay shared, so they must not be freed.
                    return std::mem::forget(Arc::clone(&self.block));
                }
                nix::libc::madvise(shared.start().cast(), shared.len(), nix::libc::MADV_REMOVE);
            }
        }
    }
}
