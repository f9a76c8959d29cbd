//! The symmetric heap of a team of GPUs.
//!
//! It belongs to one team, whose members all make the same allocations and agree on what to free.
//! So a block is at the same offset of the same segment on every rank, and a kernel finds a peer's
//! copy from its own address alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bytemuck::{Pod, Zeroable, bytes_of};
use range_alloc::RangeAllocator;
use symcoll_core::{CallKind, Signature};
use symcoll_gpu::layout::{self, MAX_RANKS, MAX_SEGMENTS};
use symcoll_gpu::{Allocation, Gpu, Stream};

use crate::helper::lock;
use crate::{Error, JobId, Result, Team};

/// Small allocations share a segment of this size. Larger ones get one of their own.
const SEGMENT: usize = 32 << 20;
const GRANULE: usize = 2 << 20;
const ALIGNMENT: usize = 256;

/// This process's segments by address. A rank that is a thread takes its peers' from here.
static EXPORTED: Mutex<BTreeMap<u64, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

pub(super) struct Heap {
    /// What kernels know of the segments.
    pub table: Allocation,
    segments: Vec<Segment>,
    /// In the order of allocation, which is the same on every rank.
    blocks: Vec<Block>,
}

struct Segment {
    /// By rank, as mapped in this process.
    copies: Vec<Arc<Allocation>>,
    /// Where each rank has this rank's copy mapped.
    seen_at: [u64; MAX_RANKS],
    free: RangeAllocator<usize>,
}

struct Block {
    segment: usize,
    range: Range<usize>,
    is_dropped: Arc<AtomicBool>,
}

/// An array's hold on its block. The memory outlives the team if the array does.
pub(super) struct Lease {
    is_dropped: Arc<AtomicBool>,
    _memory: Arc<Allocation>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

/// How a peer reaches a segment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Export {
    process: [u8; 32],
    address: u64,
    handle: [u8; 64],
}

impl Heap {
    pub fn new(gpu: &'static Gpu, stream: &Stream) -> Result<Self> {
        let table = Allocation::new(gpu, layout::HEAP, false)?;
        stream.zero(table.address(), layout::HEAP)?;
        Ok(Self { table, segments: Vec::new(), blocks: Vec::new() })
    }

    /// The segment that holds `addresses` of `rank`'s own, and their offset in it.
    pub fn locate(&self, rank: usize, addresses: Range<u64>) -> Option<(usize, u64)> {
        self.segments.iter().enumerate().find_map(|(index, segment)| {
            let start = segment.copies[rank].address();
            let end = start + segment.free.initial_range().end as u64;
            (start <= addresses.start && addresses.end <= end)
                .then(|| (index, addresses.start - start))
        })
    }

    /// The address in this process of a place in the copy of `rank`.
    pub fn address(&self, rank: usize, (segment, offset): (usize, u64)) -> u64 {
        self.segments[segment].copies[rank].address() + offset
    }

    /// Where each rank has `addresses` of `rank`'s own mapped.
    pub fn seen_at(&self, rank: usize, addresses: Range<u64>) -> Option<[u64; MAX_RANKS]> {
        let (segment, offset) = self.locate(rank, addresses)?;
        Some(self.segments[segment].seen_at.map(|start| start + offset))
    }

    /// Takes `bytes` of zeros on every rank. `signature` is what they must agree on.
    pub fn allocate(
        &mut self,
        host: &Team,
        stream: &Stream,
        signature: Signature,
        bytes: usize,
    ) -> Result<(u64, Lease)> {
        host.exchange(signature, &[0u8])?;
        if bytes > crate::limits::MAX_ALLOCATION {
            return Err(Error::Exhausted(format!(
                "{bytes} bytes is more than one allocation holds"
            )));
        }
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let mut taken = self.take(bytes);
        if taken.is_none() {
            self.reclaim(host)?;
            taken = self.take(bytes);
        }
        if taken.is_none() {
            self.grow(host, stream, bytes.next_multiple_of(GRANULE).max(SEGMENT))?;
            taken = self.take(bytes);
        }
        let (segment, range) =
            taken.ok_or_else(|| Error::Exhausted("the device heap is full".into()))?;
        let address = self.address(host.rank(), (segment, range.start as u64));
        let (is_dropped, memory) =
            (Arc::<AtomicBool>::default(), &self.segments[segment].copies[host.rank()]);
        let lease = Lease { is_dropped: Arc::clone(&is_dropped), _memory: Arc::clone(memory) };
        self.blocks.push(Block { segment, range, is_dropped });
        agree(host, stream.zero(address, bytes)).map(|()| (address, lease))
    }

    fn take(&mut self, bytes: usize) -> Option<(usize, Range<usize>)> {
        self.segments
            .iter_mut()
            .enumerate()
            .find_map(|(index, segment)| Some((index, segment.free.allocate_range(bytes).ok()?)))
    }

    /// Frees the blocks that every rank has dropped, once no rank has work that could use them.
    fn reclaim(&mut self, host: &Team) -> Result<()> {
        let mut is_dropped = Vec::from_iter(
            self.blocks.iter().map(|block| u8::from(block.is_dropped.load(Relaxed))),
        );
        host.allreduce_in_place(&mut is_dropped, crate::Op::And)?;
        if is_dropped.contains(&1) {
            agree(host, self.table.gpu().synchronize())?;
            let mut is_dropped = is_dropped.into_iter();
            for block in self.blocks.extract_if(.., |_| is_dropped.next() == Some(1)) {
                self.segments[block.segment].free.free_range(block.range);
            }
        }
        Ok(())
    }

    fn grow(&mut self, host: &Team, stream: &Stream, bytes: usize) -> Result<()> {
        if self.segments.len() == MAX_SEGMENTS {
            return Err(Error::Exhausted(format!(
                "the device heap has {MAX_SEGMENTS} segments, which is the limit"
            )));
        }
        let (gpu, signature) = (self.table.gpu(), Signature::new(CallKind::Window).count(bytes));
        let (own, export) = agree(host, export(gpu, bytes))?;
        let exports = host.exchange(signature, &[export])?;
        let copies = agree(
            host,
            exports.iter().map(|theirs| import(gpu, theirs, &export)).collect::<Result<Vec<_>>>(),
        )?;
        drop(own);

        let mut entry = layout::Segment { bytes: bytes as u64, ..Zeroable::zeroed() };
        entry.copies.iter_mut().zip(&copies).for_each(|(address, copy)| *address = copy.address());
        let mut seen_at = [0; MAX_RANKS];
        host.alltoall(&entry.copies[..host.size()], &mut seen_at[..host.size()])?;
        let (table, count) = (self.table.address(), self.segments.len());
        let written = stream.upload(
            table + (layout::HEAP_SEGMENTS + count * size_of_val(&entry)) as u64,
            bytes_of(&entry),
        );
        agree(
            host,
            written.and_then(|()| {
                stream.upload(table + layout::HEAP_COUNT as u64, bytes_of(&(count as u64 + 1)))
            }),
        )?;
        self.segments.push(Segment { copies, seen_at, free: RangeAllocator::new(0..bytes) });
        Ok(())
    }
}

fn export(gpu: &'static Gpu, bytes: usize) -> Result<(Arc<Allocation>, Export)> {
    // A process id would not do: ranks may be in different PID namespaces.
    static PROCESS: OnceLock<Result<JobId>> = OnceLock::new();
    let mut process = [0; 32];
    process.copy_from_slice(PROCESS.get_or_init(JobId::random).clone()?.as_str().as_bytes());
    let own = Arc::new(Allocation::new(gpu, bytes, true)?);
    let mut exported = lock(&EXPORTED);
    exported.retain(|_, segment| segment.strong_count() > 0);
    exported.insert(own.address(), Arc::downgrade(&own));
    let export = Export { process, address: own.address(), handle: own.export()? };
    Ok((own, export))
}

fn import(gpu: &'static Gpu, theirs: &Export, own: &Export) -> Result<Arc<Allocation>> {
    let sibling = lock(&EXPORTED)
        .get(&theirs.address)
        .and_then(Weak::upgrade)
        .filter(|_| theirs.process == own.process);
    match sibling {
        Some(sibling) => gpu.enable_access(sibling.gpu()).map(|()| sibling),
        None => Allocation::import(gpu, theirs.handle).map(Arc::new),
    }
}

/// Gives every rank the first error that any of them has.
pub(super) fn agree<T>(host: &Team, outcome: Result<T>) -> Result<T> {
    let mut failures = vec![0; host.size()];
    host.allgather(
        &[match outcome {
            Ok(_) => 0u8,
            Err(Error::Exhausted(_)) => 1,
            Err(_) => 2,
        }],
        &mut failures,
    )?;
    let Some(rank) = failures.iter().position(|&failure| failure != 0) else { return outcome };
    let mut message = outcome.err().map(|error| error.to_string().into_bytes()).unwrap_or_default();
    message.resize(4096, b' ');
    host.broadcast(&mut message, rank)?;
    let message = format!("rank {rank}: {}", String::from_utf8_lossy(&message).trim_end());
    Err(if failures[rank] == 1 { Error::Exhausted(message) } else { Error::Device(message) })
}
