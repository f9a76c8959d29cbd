//! A part of the job's file, mapped into this process.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

use super::{Region, SharedFile, fork};

pub struct Mapping {
    pub(super) view: View,
    /// Owns the addresses, and unmaps them.
    _addresses: MmapRaw,
}

/// Which bytes of a file lie at which addresses.
#[derive(Clone)]
pub(super) struct View {
    file: Arc<SharedFile>,
    pub(super) address: usize,
    bytes: Range<usize>,
}

impl View {
    /// Maps `part` of the view afresh, as private.
    ///
    /// # Safety
    ///
    /// The addresses must belong to this view's [`Mapping`].
    pub(super) unsafe fn make_private(&self, part: Range<usize>) -> io::Result<()> {
        // SAFETY: only the mapping's own addresses are replaced, and with the same bytes.
        unsafe {
            self.map(
                self.address + part.start,
                part,
                MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE,
            )
        }
    }

    /// Maps `part` of the view at `address`.
    ///
    /// # Safety
    ///
    /// Whatever was there must be the caller's to replace.
    pub(super) unsafe fn map(
        &self,
        address: usize,
        part: Range<usize>,
        flags: MapFlags,
    ) -> io::Result<()> {
        let Some(length) = NonZeroUsize::new(part.len()) else { return Ok(()) };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let offset = (self.bytes.start + part.start) as i64;
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            mmap(
                NonZeroUsize::new(address),
                length,
                access,
                flags | MapFlags::MAP_FIXED,
                &*self.file,
                offset,
            )
        }?;
        Ok(())
    }

    pub(super) fn whole(&self) -> Range<usize> {
        0..self.bytes.len()
    }
}

impl Mapping {
    /// Maps `bytes` of `file`. Only those that have been committed may be touched.
    pub fn new(file: &Arc<SharedFile>, bytes: Range<usize>) -> io::Result<Self> {
        let addresses = MmapOptions::new()
            .offset(bytes.start as u64)
            .len(bytes.len())
            .map_raw(file.as_fd().as_raw_fd())?;
        // A core dump would otherwise fill in every page that was never committed.
        addresses.advise(Advice::DontDump)?;
        let view = View {
            file: Arc::clone(file),
            address: addresses.as_mut_ptr().expose_provenance(),
            bytes,
        };
        fork::watch(&view);
        Ok(Self { view, _addresses: addresses })
    }

    #[inline(always)]
    pub fn region(&self) -> Region<'_> {
        let start = std::ptr::with_exposed_provenance_mut(self.view.address);
        // SAFETY: the bytes stay mapped until `self` is dropped.
        unsafe { Region::from_raw(start, self.view.bytes.len()) }
    }

    /// Makes the pages of `part` private, with their contents, so that no peer's write reaches them.
    pub fn detach(&self, part: Range<usize>) -> io::Result<()> {
        // SAFETY: the addresses are this mapping's own.
        unsafe { self.view.make_private(part.clone()) }?;
        // A private page follows the file until it is written.
        for page in part.step_by(rustix::param::page_size()) {
            let address = self.region().part(page, 1).start();
            // SAFETY: an atomic no-op changes no byte, whichever thread is using that byte.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!("lock or byte ptr [{}], 0", in(reg) address, options(nostack));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!(
                    "2: ldxrb {byte:w}, [{0}]", "stxrb {lost:w}, {byte:w}, [{0}]", "cbnz {lost:w}, 2b",
                    in(reg) address, byte = out(reg) _, lost = out(reg) _, options(nostack),
                );
            }
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        fork::forget(&self.view);
    }
}
