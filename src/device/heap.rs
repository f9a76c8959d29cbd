//! The symmetric heap of a team of devices.
//!
//! It belongs to one team, whose members all make the same allocations and agree on what to free.
//! So a block is at the same offset of the same segment on every rank, and a kernel finds a peer's
//! copy from its own address alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{Pod, Zeroable};
use range_alloc::RangeAllocator;
use symcoll_core::{CallKind, Signature, lock};
use symcoll_device::{Allocation, Device, Export, Inside, MAX_RANKS, MAX_SEGMENTS, Stream};

use crate::{Error, JobId, Result, Team};

/// Small allocations share a segment of this size. Larger ones get one of their own.
const SEGMENT: usize = 32 << 20;
const GRANULE: usize = 2 << 20;
const ALIGNMENT: usize = 256;

/// What tells a segment from every other, in any process.
type Origin = [u8; 32];

/// The segments that this process has, its own and imported. Ranks that are threads share them.
static MAPPED: Mutex<BTreeMap<Origin, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

/// Told each new segment's number and size, and each rank's copy of it as mapped here.
pub(super) type Listener = Box<dyn Fn(usize, usize, [u64; MAX_RANKS]) -> Result<()> + Send + Sync>;

pub(super) struct Heap {
    /// For the library's own copies.
    pub stream: Stream,
    pub listener: Option<Listener>,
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
struct Listing {
    origin: Origin,
    export: Export,
}

impl Heap {
    pub fn new(stream: Stream) -> Self {
        Self { stream, listener: None, segments: Vec::new(), blocks: Vec::new() }
    }

    /// Allocates a backend's own memory, and returns each rank's copy as mapped here.
    pub fn staging(&mut self, host: &Team, bytes: usize) -> Result<([u64; MAX_RANKS], Lease)> {
        let (address, lease) = self.allocate(host, Signature::new(CallKind::Window), bytes)?;
        let place = self.locate(host.rank(), address..address).unwrap_or_default();
        let copy = |rank| if rank < host.size() { self.address(rank, place) } else { 0 };
        Ok((std::array::from_fn(copy), lease))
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
            self.grow(host, bytes.next_multiple_of(GRANULE).max(SEGMENT))?;
            taken = self.take(bytes);
        }
        let (segment, range) =
            taken.ok_or_else(|| Error::Exhausted("the device heap is full".into()))?;
        let address = self.address(host.rank(), (segment, range.start as u64));
        let (is_dropped, memory) =
            (Arc::<AtomicBool>::default(), &self.segments[segment].copies[host.rank()]);
        let lease = Lease { is_dropped: Arc::clone(&is_dropped), _memory: Arc::clone(memory) };
        self.blocks.push(Block { segment, range, is_dropped });
        agree(host, self.stream.zero(address, bytes)).map(|()| (address, lease))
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
            agree(host, self.stream.device().synchronize())?;
            let mut is_dropped = is_dropped.into_iter();
            for block in self.blocks.extract_if(.., |_| is_dropped.next() == Some(1)) {
                self.segments[block.segment].free.free_range(block.range);
            }
        }
        Ok(())
    }

    fn grow(&mut self, host: &Team, bytes: usize) -> Result<()> {
        if self.segments.len() == MAX_SEGMENTS {
            return Err(Error::Exhausted(format!(
                "the device heap has {MAX_SEGMENTS} segments, which is the limit"
            )));
        }
        let (device, signature) =
            (self.stream.device(), Signature::new(CallKind::Window).count(bytes));
        let (mut addresses, mut seen_at) = ([0; MAX_RANKS], [0; MAX_RANKS]);
        let copies = if host.group.abroad().is_some() {
            let own = Arc::new(agree(host, device.allocate(bytes))?);
            vec![own; host.size()]
        } else {
            let importers = host.exchange(signature, &[agree(host, device.importer())?])?;
            let (_own, listing) = agree(host, share(device, bytes, &importers))?;
            let listings = host.exchange(signature, &[listing])?;
            agree(
                host,
                listings.iter().map(|theirs| map(device, theirs)).collect::<Result<Vec<_>>>(),
            )?
        };
        addresses.iter_mut().zip(&copies).for_each(|(address, copy)| *address = copy.address());
        if host.group.abroad().is_none() {
            host.alltoall(&addresses[..host.size()], &mut seen_at[..host.size()])?;
        }
        let number = self.segments.len();
        agree(host, self.listener.iter().try_for_each(|tell| tell(number, bytes, addresses)))?;
        self.segments.push(Segment { copies, seen_at, free: RangeAllocator::new(0..bytes) });
        Ok(())
    }
}

fn share(
    device: &'static dyn Device,
    bytes: usize,
    importers: &[u64],
) -> Result<(Arc<Allocation>, Listing)> {
    let mut origin = Origin::default();
    origin.copy_from_slice(JobId::random()?.as_str().as_bytes());
    let (own, ticket) = device.share(bytes, importers)?;
    let (own, mut mapped) = (Arc::new(own), lock(&MAPPED));
    mapped.retain(|_, segment| segment.strong_count() > 0);
    mapped.insert(origin, Arc::downgrade(&own));
    Ok((own, Listing { origin, export: Export { ticket, device: device.id(), bytes } }))
}

fn map(device: &'static dyn Device, theirs: &Listing) -> Result<Arc<Allocation>> {
    let (mut mapped, origin) = (lock(&MAPPED), theirs.origin);
    if let Some(segment) = mapped.get(&origin).and_then(Weak::upgrade) {
        return device.enable_access(theirs.export.device).map(|()| segment);
    }
    let segment = Arc::new(device.import(&theirs.export)?);
    mapped.insert(origin, Arc::downgrade(&segment));
    Ok(segment)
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
