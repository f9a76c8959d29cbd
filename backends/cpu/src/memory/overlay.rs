//! Pages of the program's own, such as its global variables, made into one part of a block.

use std::io;
use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::Arc;

use memmap2::MmapMut;
use nix::sys::mman::{MRemapFlags, MapFlags, mremap};
use symcoll_core::{Error, Result};

use super::{Block, Region, fork};

/// Pages turn private this many bytes at a time, so that they never take twice their memory.
const STEP: usize = 32 << 20;

/// Keeps some of the program's pages symmetric. Dropping it moves their contents back to private
/// memory, and leaves zeros in the window.
pub struct Overlay {
    pages: Range<usize>,
    block: Arc<Block>,
    seat: usize,
}

impl Overlay {
    /// # Safety
    ///
    /// The pages must stay writable memory that peers may write too, and no other thread may write
    /// them during this call or the drop.
    pub unsafe fn new(block: Arc<Block>, seat: usize, pages: Range<usize>) -> Result<Self> {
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
        let (mapping, start) = block.mapping(seat).map_err(refused)?;
        // This library's own statics may be among the pages, so nothing comes between the two steps.
        // SAFETY: the caller vouches for the pages, which keep their contents.
        unsafe {
            block.region(seat).part(0, pages.len()).copy_from(region(&pages));
            mapping
                .view
                .map(pages.start, start..start + pages.len(), MapFlags::MAP_SHARED)
                .map_err(refused)?;
        }
        fork::watch_overlay(pages.clone());
        Ok(Self { pages, block, seat })
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        fork::forget_overlay(&self.pages);
        for start in self.pages.clone().step_by(STEP) {
            let step = start..self.pages.end.min(start + STEP);
            let shared = self.block.region(self.seat).part(start - self.pages.start, step.len());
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

/// A private copy of an overlay's pages.
pub(super) struct Snapshot {
    copy: MmapMut,
    address: usize,
}

impl Snapshot {
    /// # Safety
    ///
    /// `pages` must be an overlay's.
    pub unsafe fn of(pages: &Range<usize>) -> io::Result<Self> {
        let mut copy = MmapMut::map_anon(pages.len())?;
        // SAFETY: an overlay's pages are mapped.
        Region::writable(&mut copy).copy_from(unsafe { region(pages) });
        Ok(Self { copy, address: pages.start })
    }

    /// Moves it to where the pages are.
    ///
    /// # Safety
    ///
    /// Whatever has been written to them since must be of no use to this process.
    pub unsafe fn replace(mut self) -> io::Result<()> {
        let (copy, length) = (NonNull::from(&mut self.copy[0]).cast(), self.copy.len());
        let (flags, target) = (
            MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED,
            NonNull::new(with_exposed_provenance_mut(self.address)),
        );
        // SAFETY: the caller vouches for the pages, and the copy's old addresses are forgotten.
        unsafe { mremap(copy, length, length, flags, target) }?;
        std::mem::forget(self.copy);
        Ok(())
    }
}

/// # Safety
///
/// `pages` must be mapped for `'a`.
unsafe fn region<'a>(pages: &Range<usize>) -> Region<'a> {
    // SAFETY: the caller vouches for them.
    unsafe { Region::from_raw(with_exposed_provenance_mut(pages.start), pages.len()) }
}
