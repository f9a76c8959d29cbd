//! Symmetric host memory, found by address.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};

use symcoll::{Context, Element, Error, Result, Slot, Team, Window};

/// Allocations that each thread finds with no lock.
const RECENT: usize = 8;

pub struct Allocation {
    pub context: Context,
    pub window: Window<u8>,
    /// Where this rank's program has it.
    pub start: usize,
    pub bytes: usize,
    /// By rank, the bytes of the window that come before it. Empty if there are none.
    pub paddings: Box<[usize]>,
    /// The address of the handle that frees it on closing.
    pub owner: usize,
}

/// By `start`.
static ALL: RwLock<BTreeMap<usize, Box<Allocation>>> = RwLock::new(BTreeMap::new());
/// Counts removals, each of which outdates what threads remember.
static EPOCH: AtomicU64 = AtomicU64::new(0);

struct Recent {
    epoch: Cell<u64>,
    /// Each one's start, its length, and itself.
    entries: [Cell<(usize, usize, *const Allocation)>; RECENT],
    next: Cell<usize>,
}

const NOTHING: (usize, usize, *const Allocation) = (0, 0, std::ptr::null());

thread_local! {
    static OWN: Recent = const {
        Recent { epoch: Cell::new(0), entries: [const { Cell::new(NOTHING) }; RECENT], next: Cell::new(0) }
    };
}

impl Allocation {
    /// Allocates on every member of `team`. `alignment` is a power of two.
    pub fn new(team: &Team, owner: usize, bytes: usize, alignment: usize) -> Result<Self> {
        // Windows start on pages, but not on the same ones on every rank.
        let slack = if alignment > 4096 { alignment } else { 0 };
        let window = team.window::<u8>(bytes.max(1).saturating_add(slack))?;
        let base = window.peer_ptr(team.rank())?.expose_provenance();
        let (start, mut paddings) = (base.next_multiple_of(alignment), Vec::new());
        if slack > 0 {
            paddings.resize(team.size(), 0u64);
            team.allgather(&[(start - base) as u64], &mut paddings)?;
        }
        let paddings = paddings.into_iter().map(|padding| padding as usize).collect();
        Ok(Self { context: team.context(), window, start, bytes, paddings, owner })
    }

    /// Makes it known, and returns its address.
    pub fn register(self) -> *mut c_void {
        let start = self.start;
        ALL.write().unwrap_or_else(PoisonError::into_inner).insert(start, Box::new(self));
        std::ptr::with_exposed_provenance_mut(start)
    }
}

/// Frees the allocation of `owner` that starts at `start`, or else all of its allocations.
pub fn free(owner: usize, start: Option<usize>) -> Result<()> {
    let starts = start.map_or(0..=usize::MAX, |start| start..=start);
    let mut all = ALL.write().unwrap_or_else(PoisonError::into_inner);
    EPOCH.fetch_add(1, Relaxed);
    match (all.extract_if(starts, |_, allocation| allocation.owner == owner).count(), start) {
        (0, Some(start)) => Err(not_allocated(start)),
        _ => Ok(()),
    }
}

pub fn not_allocated(start: usize) -> Error {
    Error::Invalid(format!("{start:#x} is not the start of one of this team's allocations"))
}

/// Some bytes of an allocation.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub allocation: &'a Allocation,
    within: usize,
}

impl<'a> Place<'a> {
    /// The place of the `bytes` at `address`, which messages call `name`.
    ///
    /// # Safety
    ///
    /// Their allocation must not be freed during `'a`.
    #[inline(always)]
    pub unsafe fn of(name: &str, address: *const c_void, bytes: usize) -> Result<Self> {
        let address = address.addr();
        let holds = |&(start, length, _): &(usize, usize, _)| address.wrapping_sub(start) < length;
        let allocation = OWN.with(|own| {
            let remembered = own.entries.iter().map(Cell::get).find(holds);
            remembered
                .filter(|_| own.epoch.get() == EPOCH.load(Relaxed))
                .map_or_else(|| own.look_up(address), |entry| entry.2)
        });
        // SAFETY: it is registered, and the caller keeps it so.
        match unsafe { allocation.as_ref() } {
            Some(allocation) if bytes <= allocation.start + allocation.bytes - address => {
                Ok(Self { allocation, within: address - allocation.start })
            }
            Some(Allocation { start, bytes: size, .. }) => Err(Error::invalid(format_args!(
                "the {name}'s {bytes} bytes from offset {} do not fit in its allocation of {size}",
                address - start
            ))),
            None => Err(Error::invalid(format_args!(
                "the {name}, {address:#x}, is not symmetric memory"
            ))),
        }
    }

    /// Its offset in the window of `rank`.
    #[inline(always)]
    pub fn offset(self, rank: usize) -> usize {
        self.within + self.allocation.paddings.get(rank).unwrap_or(&0)
    }

    /// The window as elements of `T`, and its index there.
    #[inline(always)]
    pub fn element<T: Element>(self, rank: usize) -> Result<(&'a Window<T>, usize)> {
        if !self.within.is_multiple_of(size_of::<T>()) {
            return Err(Error::invalid(format_args!(
                "the address is not aligned for {}",
                T::DTYPE
            )));
        }
        Ok((self.allocation.window.as_type(), self.offset(rank) / size_of::<T>()))
    }

    #[inline(always)]
    pub fn slot<T: Element>(self, rank: usize) -> Result<Slot<'a, T>> {
        self.element(rank).map(|(window, index)| window.at(index))
    }

    /// Where `rank`'s copy is in this process.
    pub fn address_on(self, rank: usize) -> Result<*mut c_void> {
        Ok(self.allocation.window.peer_ptr(rank)?.wrapping_add(self.offset(rank)).cast())
    }
}

impl Recent {
    /// The allocation that holds `address` or ends there, or null.
    #[cold]
    fn look_up(&self, address: usize) -> *const Allocation {
        let all = ALL.read().unwrap_or_else(PoisonError::into_inner);
        if self.epoch.replace(EPOCH.load(Relaxed)) != self.epoch.get() {
            self.entries.iter().for_each(|entry| entry.set(NOTHING));
        }
        let below = all.range(..=address).next_back().map(|entry| &**entry.1);
        below.filter(|found| address - found.start <= found.bytes).map_or(
            std::ptr::null(),
            |found| {
                let index = self.next.replace((self.next.get() + 1) % RECENT);
                self.entries[index].set((found.start, found.bytes, found));
                found
            },
        )
    }
}
