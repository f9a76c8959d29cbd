//! Cuts a forked child off from the job: its mappings turn private, its sockets close, and its calls
//! fail.

use std::cell::Cell;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use super::mapping::View;

struct Watched {
    views: Vec<View>,
    sockets: Vec<RawFd>,
}

static WATCHED: Mutex<Watched> = Mutex::new(Watched { views: Vec::new(), sockets: Vec::new() });
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Held across a fork, so that the child finds the lists whole.
    static FORKING: Cell<Option<MutexGuard<'static, Watched>>> = const { Cell::new(None) };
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

fn watched() -> MutexGuard<'static, Watched> {
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks live as long as the process, and the child's makes only system calls.
    HOOKS.call_once(|| unsafe {
        nix::libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
    symcoll_core::lock(&WATCHED)
}

extern "C" fn before() {
    let _ = FORKING.try_with(|held| held.set(Some(watched())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Ok(Some(watched)) = FORKING.try_with(Cell::take) else { return };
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
