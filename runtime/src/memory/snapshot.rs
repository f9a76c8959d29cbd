//! Replaces shared pages by a private copy of their contents.

use std::io;
use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use memmap2::MmapMut;
use nix::sys::mman::{MRemapFlags, mremap};

use super::{Region, Source};

/// A private copy of some shared pages.
pub(super) struct Snapshot {
    copy: MmapMut,
    address: usize,
}

impl Snapshot {
    /// # Safety
    ///
    /// `pages` must be mapped.
    pub unsafe fn of(pages: &Range<usize>) -> io::Result<Self> {
        let mut copy = MmapMut::map_anon(pages.len())?;
        // SAFETY: the caller guarantees the pages.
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
        // SAFETY: the caller guarantees the pages, and the copy's old addresses are forgotten.
        unsafe { mremap(copy, length, length, flags, target) }?;
        std::mem::forget(self.copy);
        Ok(())
    }
}

/// # Safety
///
/// `pages` must be mapped for `'a`.
pub(super) unsafe fn region<'a>(pages: &Range<usize>) -> Source<'a> {
    // SAFETY: the caller guarantees them.
    unsafe { Region::from_raw(with_exposed_provenance_mut(pages.start), pages.len()) }.source()
}
