//! Detaches a forked child from the job: its sockets are closed, its calls fail, and it maps none
//! of the job's memfd.
//!
//! A private mapping of the file would go on showing the parent's later writes. So the arrays that
//! the program can address are copied before the fork, and any other access faults in the child.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

use super::snapshot::Snapshot;
use crate::host;

/// A fork copies arrays of up to the available memory divided by this.
const AFFORDABLE_SHARE: usize = 4;

/// Shared pages that the program can address, in the order in which they get a copy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pages {
    /// The program's own variables. A child cannot run without them.
    Overlay,
    /// This rank's part of an allocation.
    Own,
    /// A peer's part.
    Peer,
}

struct Watched {
    mappings: Vec<Range<usize>>,
    /// By start: the end, and the kind.
    arrays: BTreeMap<usize, (usize, Pages)>,
    sockets: Vec<RawFd>,
}

/// What a thread holds across a fork: the lock, so that the child finds the lists consistent, and
/// the copies.
type Held = (MutexGuard<'static, Watched>, Vec<(Pages, Option<Snapshot>)>);

static WATCHED: Mutex<Watched> =
    Mutex::new(Watched { mappings: Vec::new(), arrays: BTreeMap::new(), sockets: Vec::new() });
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORKING: Cell<Option<Held>> = const { Cell::new(None) };
}

/// How many forks lie between this process and the one that first mapped a job.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub fn watch_mapping(addresses: Range<usize>) {
    watched().mappings.push(addresses);
}

pub fn forget_mapping(start: usize) {
    watched().mappings.retain(|mapping| mapping.start != start);
}

/// The pages must stay mapped until [`forget`] is called with their start.
pub fn watch(addresses: Range<usize>, kind: Pages) {
    watched().arrays.insert(addresses.start, (addresses.end, kind));
}

pub fn forget(start: usize) {
    watched().arrays.remove(&start);
}

/// A socket that no forked child keeps open, so that its other end sees this process die.
pub struct CloseOnFork<S: AsRawFd>(S);

impl<S: AsRawFd> From<S> for CloseOnFork<S> {
    fn from(socket: S) -> Self {
        watched().sockets.push(socket.as_raw_fd());
        Self(socket)
    }
}

impl<S: AsRawFd> std::ops::Deref for CloseOnFork<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsRawFd> Drop for CloseOnFork<S> {
    fn drop(&mut self) {
        watched().sockets.retain(|&socket| socket != self.0.as_raw_fd());
    }
}

/// Installs the handlers for a fork, unless that has been done.
pub fn install_hooks() {
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks live as long as the process.
    HOOKS.call_once(|| unsafe {
        nix::libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

fn watched() -> MutexGuard<'static, Watched> {
    install_hooks();
    symcoll_core::lock(&WATCHED)
}

impl Watched {
    /// The arrays that there is memory to copy. Adjacent ones are joined, to save mappings.
    fn affordable(&self) -> Vec<(Pages, Range<usize>)> {
        let mut arrays =
            Vec::from_iter(self.arrays.iter().map(|(&start, &(end, kind))| (kind, start..end)));
        arrays.sort_by_key(|array| array.0);
        let mut budget =
            std::cell::LazyCell::new(|| host::memory::budget().available / AFFORDABLE_SHARE);
        arrays.retain(|(kind, pages)| {
            *kind == Pages::Overlay
                || budget.checked_sub(pages.len()).map(|rest| *budget = rest).is_some()
        });
        arrays.dedup_by(|(kind, next), (earlier_kind, earlier)| {
            let is_adjacent = kind == earlier_kind && earlier.end == next.start;
            earlier.end = if is_adjacent { next.end } else { earlier.end };
            is_adjacent
        });
        arrays
    }
}

extern "C" fn before() {
    let watched = watched();
    // SAFETY: pages are listed only while they are mapped.
    let copy = |(kind, pages)| (kind, unsafe { Snapshot::of(&pages) }.ok());
    let snapshots = watched.affordable().into_iter().map(copy).collect();
    let _ = FORKING.try_with(|held| held.set(Some((watched, snapshots))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    let (watched, snapshots) = FORKING.try_with(Cell::take).ok().flatten().unzip();
    // SAFETY: whatever has been written to the pages since the snapshot is the parent's.
    let restore =
        |snapshot: Option<Snapshot>| snapshot.is_some_and(|it| unsafe { it.replace() }.is_ok());
    // Overlays come first, as this module's own statics may be in one.
    let mut snapshots = snapshots.into_iter().flatten().peekable();
    while let Some((_, snapshot)) = snapshots.next_if(|(kind, _)| *kind == Pages::Overlay) {
        if !restore(snapshot) {
            std::process::abort();
        }
    }
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut watched) = watched else { return };
    // From here on the pages are private, and a later fork needs to do nothing about them.
    watched.arrays.clear();
    for mapping in std::mem::take(&mut watched.mappings) {
        let Some(length) = NonZeroUsize::new(mapping.len()) else { continue };
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED | MapFlags::MAP_NORESERVE;
        // SAFETY: the addresses are those of a live mapping, which this library leaves alone in a
        // child.
        if unsafe {
            mmap_anonymous(NonZeroUsize::new(mapping.start), length, ProtFlags::PROT_NONE, flags)
        }
        .is_err()
        {
            std::process::abort();
        }
    }
    snapshots.for_each(|(_, snapshot)| _ = restore(snapshot));
    for &socket in &watched.sockets {
        // SAFETY: the descriptor stays open for its owner to close, but now refers to /dev/null.
        unsafe {
            let nothing = nix::libc::open(c"/dev/null".as_ptr(), nix::libc::O_RDONLY);
            nix::libc::dup3(nothing, socket, nix::libc::O_CLOEXEC);
            nix::libc::close(nothing);
        }
    }
}
