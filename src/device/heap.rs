//! The symmetric heap of a team of devices.
//!
//! It belongs to one team, whose members all make the same allocations and agree on what to free.
//! So a block is at the same offset of the same segment on every rank, and a kernel finds a peer's
//! copy from its own address alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use bytemuck::{Pod, Zeroable};
use range_alloc::RangeAllocator;
use symcoll_core::{CallKind, Signature, lock};
use symcoll_device::{Allocation, Device, Export, MAX_RANKS, MAX_SEGMENTS, Stream, StreamInner};

use crate::{Error, JobId, Result, Team};

/// Small allocations share a segment of this size. Larger ones get one of their own.
const SEGMENT: usize = 32 << 20;
const GRANULE: usize = 2 << 20;
const ALIGNMENT: usize = 256;

/// What tells a segment from every other, in any process.
type Origin = [u8; 32];

/// The segments that this process has, its own and imported. Ranks that are threads share them.
static MAPPED: Mutex<BTreeMap<Origin, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

/// Told of each segment that is added or freed: its number, its size or zero, each rank's copy of it
/// as mapped here, and how many numbers there now are.
pub(super) type Listener =
    Box<dyn Fn(usize, usize, [u64; MAX_RANKS], usize) -> Result<()> + Send + Sync>;

/// The allocator. It is used only within a collective call.
pub(super) struct Heap {
    /// For the library's own copies.
    pub stream: Stream,
    pub listener: Option<Listener>,
    pub segments: Segments,
    /// Each segment's free ranges. A number whose segment has been freed has none, and is reused.
    free: Vec<Option<RangeAllocator<usize>>>,
    /// In the order of allocation, which is the same on every rank.
    blocks: Vec<Block>,
}

/// Where the heap is mapped, for any thread to look up. No one holds its lock while waiting for a peer.
#[derive(Clone, Default)]
pub(super) struct Segments(Arc<RwLock<BTreeMap<usize, Segment>>>);

struct Segment {
    bytes: usize,
    /// By rank, as mapped in this process.
    copies: Vec<Arc<Allocation>>,
    /// Where each rank has this rank's copy mapped.
    seen_at: [u64; MAX_RANKS],
}

struct Block {
    segment: usize,
    range: Range<usize>,
    is_dropped: Arc<AtomicBool>,
}

/// An array's hold on its block. The memory outlives the team if the array does.
pub(super) struct AllocationGuard {
    is_dropped: Arc<AtomicBool>,
    _memory: Arc<Allocation>,
}

impl Drop for AllocationGuard {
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

impl Segments {
    /// The address in this process of `peer`'s copy of `addresses`, which are `rank`'s own.
    pub fn address_on(&self, rank: usize, addresses: Range<u64>, peer: usize) -> Option<u64> {
        self.find(rank, addresses, |segment, offset| segment.copies[peer].address() + offset)
    }

    /// Where each rank has `addresses` of `rank`'s own mapped.
    pub fn seen_at(&self, rank: usize, addresses: Range<u64>) -> Option<[u64; MAX_RANKS]> {
        self.find(rank, addresses, |segment, offset| segment.seen_at.map(|start| start + offset))
    }

    fn find<R>(
        &self,
        rank: usize,
        addresses: Range<u64>,
        found: impl Fn(&Segment, u64) -> R,
    ) -> Option<R> {
        self.read().values().find_map(|segment| {
            let start = segment.copies[rank].address();
            let is_within =
                start <= addresses.start && addresses.end <= start + segment.bytes as u64;
            is_within.then(|| found(segment, addresses.start - start))
        })
    }

    fn read(&self) -> RwLockReadGuard<'_, BTreeMap<usize, Segment>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns what was there, so that it is freed with no lock held.
    fn replace(&self, number: usize, segment: Option<Segment>) -> Option<Segment> {
        let mut segments = self.0.write().unwrap_or_else(PoisonError::into_inner);
        match segment {
            Some(segment) => segments.insert(number, segment),
            None => segments.remove(&number),
        }
    }
}

impl Heap {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            listener: None,
            segments: Segments::default(),
            free: Vec::new(),
            blocks: Vec::new(),
        }
    }

    /// Allocates a backend's own memory, and returns each rank's copy as mapped here.
    pub fn staging(
        &mut self,
        host: &Team,
        bytes: usize,
    ) -> Result<([u64; MAX_RANKS], AllocationGuard)> {
        let (address, guard) = self.allocate(host, Signature::new(CallKind::Window), bytes)?;
        let copy = |rank| {
            (rank < host.size())
                .then(|| self.segments.address_on(host.rank(), address..address + 1, rank))?
        };
        Ok((std::array::from_fn(|rank| copy(rank).unwrap_or(0)), guard))
    }

    /// Takes `bytes` of zeros on every rank. `signature` is what they must agree on.
    pub fn allocate(
        &mut self,
        host: &Team,
        signature: Signature,
        bytes: usize,
    ) -> Result<(u64, AllocationGuard)> {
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
            self.free_empty_segments(host)?;
            self.grow(host, bytes.next_multiple_of(GRANULE).max(SEGMENT))?;
            taken = self.take(bytes);
        }
        let (segment, range) =
            taken.ok_or_else(|| Error::Exhausted("the device heap is full".into()))?;
        let memory = Arc::clone(&self.segments.read()[&segment].copies[host.rank()]);
        let (address, is_dropped) =
            (memory.address() + range.start as u64, Arc::<AtomicBool>::default());
        let guard = AllocationGuard { is_dropped: Arc::clone(&is_dropped), _memory: memory };
        self.blocks.push(Block { segment, range, is_dropped });
        agree(host, self.stream.zero(address, bytes)).map(|()| (address, guard))
    }

    fn take(&mut self, bytes: usize) -> Option<(usize, Range<usize>)> {
        let mut segments = self.free.iter_mut().enumerate();
        segments
            .find_map(|(number, free)| Some((number, free.as_mut()?.allocate_range(bytes).ok()?)))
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
                self.free[block.segment]
                    .iter_mut()
                    .for_each(|free| free.free_range(block.range.clone()));
            }
        }
        Ok(())
    }

    /// Gives back the segments that hold no block, since the allocation in hand fits in none of them.
    fn free_empty_segments(&mut self, host: &Team) -> Result<()> {
        for number in 0..self.free.len() {
            if self.free[number].take_if(|free| free.is_empty()).is_some() {
                let told = self.tell_listener(number, 0, [0; MAX_RANKS]);
                // Exported memory may be freed only after its importers have unmapped it.
                let segment = self.segments.replace(number, None);
                let own = segment.map(|mut segment| segment.copies.swap_remove(host.rank()));
                agree(host, told)?;
                drop(own);
            }
        }
        Ok(())
    }

    fn tell_listener(&self, number: usize, bytes: usize, copies: [u64; MAX_RANKS]) -> Result<()> {
        self.listener
            .iter()
            .try_for_each(|tell| tell(number, bytes, copies, self.free.len().max(number + 1)))
    }

    fn grow(&mut self, host: &Team, bytes: usize) -> Result<()> {
        let number = self.free.iter().position(Option::is_none).unwrap_or(self.free.len());
        if number == MAX_SEGMENTS {
            return Err(Error::Exhausted(format!(
                "the device heap has {MAX_SEGMENTS} segments, which is the limit"
            )));
        }
        let (device, signature) =
            (self.stream.device(), Signature::new(CallKind::Window).count(bytes));
        let (mut addresses, mut seen_at) = ([0; MAX_RANKS], [0; MAX_RANKS]);
        let copies = if host.group.remote().is_some() {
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
        if host.group.remote().is_none() {
            host.alltoall(&addresses[..host.size()], &mut seen_at[..host.size()])?;
        }
        agree(host, self.tell_listener(number, bytes, addresses))?;
        self.segments.replace(number, Some(Segment { bytes, copies, seen_at }));
        self.free.resize_with(self.free.len().max(number + 1), || None);
        self.free[number] = Some(RangeAllocator::new(0..bytes));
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
