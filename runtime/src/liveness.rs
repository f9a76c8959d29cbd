//! Liveness from the kernel: a word in shared memory that it marks when this rank dies.
//!
//! A thread that does nothing else lists the word as a robust futex. The kernel marks it as that
//! thread ends, before the process's memory is torn down, whether or not anyone reaps it, and
//! whatever children it has forked. Peers in any PID namespace read it with one load.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};

use nix::errno::Errno;
use nix::libc::{FUTEX_OWNER_DIED, SYS_get_robust_list, SYS_set_robust_list, syscall};
use nix::sys::signal::SigSet;

use crate::memory::Mapping;
use crate::sync::accept_heavy_fences;

/// Keeps a life word until it is dropped, or the process ends.
pub struct LivenessFutex {
    thread: Thread,
    dismissed: Arc<AtomicBool>,
}

/// The kernel's `robust_list_head`, and then the list's one node.
#[repr(C)]
struct RobustList {
    first: usize,
    node_to_word: isize,
    pending: usize,
    node: usize,
}

const HEAD_BYTES: usize = std::mem::offset_of!(RobustList, node);

impl LivenessFutex {
    /// Keeps the word at `offset` in `mapping`.
    pub fn start(mapping: Arc<Mapping>, offset: usize) -> io::Result<Self> {
        let dismissed = Arc::new(AtomicBool::new(false));
        let (report, outcome) = mpsc::channel();
        let is_dismissed = Arc::clone(&dismissed);
        let keep = move || {
            // The program's handlers belong on the program's threads.
            let _ = SigSet::all().thread_block();
            let held = while_listed(mapping.region().get(offset), || {
                let _ = report.send(Ok(()));
                // This can take tens of milliseconds, which start-up need not wait for.
                accept_heavy_fences();
                while !is_dismissed.load(Acquire) {
                    thread::park();
                }
            });
            let _ = report.send(held);
        };
        let handle = thread::Builder::new().name("symcoll-keeper".into()).spawn(keep)?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Self { thread: handle.thread().clone(), dismissed })
    }
}

impl Drop for LivenessFutex {
    fn drop(&mut self) {
        self.dismissed.store(true, Release);
        self.thread.unpark();
    }
}

/// Runs `body` with `life` as this thread's only robust futex, and then marks it as ended.
fn while_listed(life: &AtomicU32, body: impl FnOnce()) -> io::Result<()> {
    let mut list = RobustList { first: 0, node_to_word: 0, pending: 0, node: 0 };
    let node = (&raw const list.node).addr();
    list.first = node;
    list.node = (&raw const list).addr();
    list.node_to_word = life.as_ptr().addr().wrapping_sub(node) as isize;
    life.store(nix::unistd::gettid().as_raw() as u32, Release);

    let (mut libc_list, mut libc_bytes) = (0usize, 0usize);
    // SAFETY: the first call fills two locals. The list and the word outlive the second's effect.
    unsafe {
        Errno::result(syscall(SYS_get_robust_list, 0, &raw mut libc_list, &raw mut libc_bytes))?;
        Errno::result(syscall(SYS_set_robust_list, &raw const list, HEAD_BYTES))?;
    }
    body();
    life.store(FUTEX_OWNER_DIED, Release);
    // SAFETY: this puts back the list that the C library made for this thread.
    unsafe { syscall(SYS_set_robust_list, libc_list, HEAD_BYTES) };
    Ok(())
}
