//! Cuts a forked child off from the job: its mappings turn private, its sockets close, and its calls
//! fail.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once};

use super::mapping::View;
use super::overlay::Snapshot;

struct Watched {
    views: Vec<View>,
    overlays: Vec<Range<usize>>,
    sockets: Vec<RawFd>,
}

/// What a fork under way holds: the lists, so that the child finds them whole, and the overlays as
/// they were, since the parent may go on before the child does.
type Held = (MutexGuard<'static, Watched>, Vec<io::Result<Snapshot>>);

static WATCHED: Mutex<Watched> =
    Mutex::new(Watched { views: Vec::new(), overlays: Vec::new(), sockets: Vec::new() });
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORKING: Cell<Option<Held>> = const { Cell::new(None) };
}

/// How many forks lie between this process and the one that first mapped a job.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub fn watch(view: &View) {
    watched().views.push(view.clone());
}

pub fn forget(view: &View) {
    watched().views.retain(|other| other.address != view.address);
}

pub fn watch_overlay(pages: Range<usize>) {
    watched().overlays.push(pages);
}

pub fn forget_overlay(pages: &Range<usize>) {
    watched().overlays.retain(|other| other != pages);
}

/// A socket that no forked child keeps open, so that its other end sees this process die.
pub struct Unforked<S: AsRawFd>(S);

impl<S: AsRawFd> From<S> for Unforked<S> {
    fn from(socket: S) -> Self {
        watched().sockets.push(socket.as_raw_fd());
        Self(socket)
    }
}

impl<S: AsRawFd> std::ops::Deref for Unforked<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsRawFd> Drop for Unforked<S> {
    fn drop(&mut self) {
        watched().sockets.retain(|&socket| socket != self.0.as_raw_fd());
    }
}

/// Installs the handlers for a fork, unless that has been done.
pub fn install_hooks() {
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks live as long as the process, and the child's makes only system calls.
    HOOKS.call_once(|| unsafe {
        nix::libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

fn watched() -> MutexGuard<'static, Watched> {
    install_hooks();
    symcoll_core::lock(&WATCHED)
}

extern "C" fn before() {
    let watched = watched();
    // SAFETY: pages are listed only while their overlay lives.
    let snapshots = watched.overlays.iter().map(|pages| unsafe { Snapshot::of(pages) }).collect();
    let _ = FORKING.try_with(|held| held.set(Some((watched, snapshots))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    let (watched, snapshots) = FORKING.try_with(Cell::take).ok().flatten().unzip();
    // These come first, as this module's own statics may be in an overlay.
    for snapshot in snapshots.into_iter().flatten() {
        // SAFETY: what has been written since is the parent's. With no copy, the child would write there.
        if snapshot.and_then(|snapshot| unsafe { snapshot.replace() }).is_err() {
            std::process::abort();
        }
    }
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut watched) = watched else { return };
    watched.overlays.clear();
    for view in &watched.views {
        // SAFETY: a view is listed only while its mapping lives.
        let _ = unsafe { view.make_private(view.whole()) };
    }
    for &socket in &watched.sockets {
        // SAFETY: the number stays open for its owner to close, but names nothing of use.
        unsafe {
            let nothing = nix::libc::open(c"/dev/null".as_ptr(), nix::libc::O_RDONLY);
            nix::libc::dup3(nothing, socket, nix::libc::O_CLOEXEC);
            nix::libc::close(nothing);
        }
    }
}
