//! A device's memory: an anonymous file with a header, which any process may map.

use std::fs::File;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize, fence};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::futex;

use crate::call::{Failure, MEMORY_ALLOCATION, Result};
use crate::device::{Device, MOST_DEVICES};

/// Devices keep every byte XORed with this, so new memory is dirty though no page was touched.
pub const DIRT: u8 = 0xa5;
pub const WORD_DIRT: u64 = u64::from_ne_bytes([DIRT; 8]);
/// What one process may take of each device.
pub const CAPACITY: usize = 8 << 30;
pub const FILE_NAME: &str = "acl-stand-in";

const HEADER_BYTES: usize = size_of::<Header>().next_multiple_of(4096);
const LINE_BYTES: usize = 64;
const BELLS: usize = 61;

static TAKEN: [AtomicUsize; MOST_DEVICES] = [const { AtomicUsize::new(0) }; MOST_DEVICES];

#[repr(C)]
pub struct Header {
    device: AtomicUsize,
    /// The handle under which it was exported, or 0.
    pub shareable: AtomicU64,
    /// The processes that may import it, then zeros.
    pub allowed: [AtomicI32; 512],
    /// Lines take these in turn, so that a write seldom wakes a waiter that it does not concern.
    bells: [Waker; BELLS],
}

#[repr(C)]
struct Waker {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

/// Bytes taken from a device's capacity.
struct Charge {
    device: Device,
    bytes: usize,
}

impl Charge {
    fn new(device: Device, bytes: usize) -> Result<Self> {
        let take = |taken: usize| taken.checked_add(bytes).filter(|&taken| taken <= CAPACITY);
        match TAKEN[device].fetch_update(Relaxed, Relaxed, take) {
            Ok(_) => Ok(Self { device, bytes }),
            Err(_) => Err(out_of_memory(format!("device {device} cannot spare {bytes} bytes"))),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        TAKEN[self.device].fetch_sub(self.bytes, Relaxed);
    }
}

pub fn out_of_memory(cause: impl std::fmt::Display) -> Failure {
    Failure::blameless(MEMORY_ALLOCATION, format!("out of memory: {cause}"))
}

pub struct Allocation {
    pages: MmapRaw,
    /// An importer pays nothing.
    _charge: Option<Charge>,
}

impl Allocation {
    /// The file is what lets other processes reach it.
    pub fn new(device: Device, bytes: usize) -> Result<(Self, File)> {
        let charge = Charge::new(device, bytes)?;
        let file = File::from(memfd_create(FILE_NAME, MemfdFlags::CLOEXEC).map_err(out_of_memory)?);
        file.set_len((HEADER_BYTES + bytes) as u64).map_err(out_of_memory)?;
        let pages = MmapRaw::map_raw(&file).map_err(out_of_memory)?;
        let allocation = Self { pages, _charge: Some(charge) };
        allocation.header().device.store(device, SeqCst);
        Ok((allocation, file))
    }

    /// Maps another process's allocation.
    pub fn open(file: &File) -> Option<Self> {
        let pages = MmapRaw::map_raw(file).ok().filter(|pages| pages.len() > HEADER_BYTES)?;
        Some(Self { pages, _charge: None })
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the pages hold a header, which is all atomics and so valid whatever its bits.
        unsafe { &*self.pages.as_ptr().cast() }
    }

    pub fn device(&self) -> Device {
        self.header().device.load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.pages.len() - HEADER_BYTES
    }

    pub fn data(&self) -> *mut u8 {
        self.pages.as_mut_ptr().wrapping_add(HEADER_BYTES)
    }

    /// Wakes whoever waits on bytes that have just been written.
    pub fn announce(&self, offset: usize, bytes: usize) {
        // Either this sees the sleeper, or the sleeper sees the write.
        fence(SeqCst);
        for line in (offset / LINE_BYTES..(offset + bytes).div_ceil(LINE_BYTES)).take(BELLS) {
            let bell = &self.header().bells[line % BELLS];
            if bell.sleepers.load(SeqCst) != 0 {
                bell.rings.fetch_add(1, SeqCst);
                _ = futex::wake(&bell.rings, futex::Flags::empty(), i32::MAX as u32);
            }
        }
    }

    /// Sleeps until `ready`, which depends on the word at `offset`.
    pub fn wait(&self, offset: usize, ready: impl Fn() -> bool) {
        // A writer may be killed between its write and its announcement.
        const DEADLINE: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        let bell = &self.header().bells[offset / LINE_BYTES % BELLS];
        bell.sleepers.fetch_add(1, SeqCst);
        loop {
            let rings = bell.rings.load(SeqCst);
            if ready() {
                break;
            }
            _ = futex::wait(&bell.rings, futex::Flags::empty(), rings, Some(&DEADLINE));
        }
        bell.sleepers.fetch_sub(1, SeqCst);
    }
}
