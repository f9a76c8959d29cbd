//! The memfd that holds all the shared memory of a job. It has no name, so it is freed with the
//! last rank.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

pub struct SharedFile(OwnedFd);

impl SharedFile {
    pub fn create() -> io::Result<Self> {
        Ok(Self(memfd_create("symcoll", MFdFlags::MFD_CLOEXEC)?))
    }

    /// Gives `range` its pages now, so that touching them cannot raise SIGBUS.
    pub fn commit(&self, range: Range<usize>) -> io::Result<()> {
        // Past this limit the kernel would kill the process instead of refusing.
        if range.end as u64 > getrlimit(Resource::RLIMIT_FSIZE)?.0 {
            return Err(io::Error::other("`ulimit -f` is too low"));
        }
        self.allocate(FallocateFlags::empty(), range)
    }

    /// Frees the pages of `range`, which then reads as zeros.
    pub fn discard(&self, range: Range<usize>) -> io::Result<()> {
        self.allocate(
            FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE,
            range,
        )
    }

    fn allocate(&self, mode: FallocateFlags, range: Range<usize>) -> io::Result<()> {
        while !range.is_empty() {
            match fallocate(&self.0, mode, range.start as i64, range.len() as i64) {
                Err(Errno::EINTR) => {}
                result => return Ok(result?),
            }
        }
        Ok(())
    }
}

impl From<OwnedFd> for SharedFile {
    fn from(file: OwnedFd) -> Self {
        Self(file)
    }
}

impl From<SharedFile> for OwnedFd {
    fn from(file: SharedFile) -> Self {
        file.0
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
