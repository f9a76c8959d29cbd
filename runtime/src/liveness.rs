//! Detects a rank's death through a robust futex in shared memory.
//!
//! A thread that does nothing else holds the futex. When that thread ends, the kernel marks the
//! word: before it tears down the process's memory, whether or not anyone reaps the process, and
//! whatever children it has forked. Peers in any PID namespace read the mark with one load.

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

/// Holds a rank's robust futex until it is dropped, or the process ends.
pub struct LivenessFutex {
    thread: Thread,
    stopped: Arc<AtomicBool>,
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
    /// Holds the futex at `offset` in `mapping`.
    pub fn start(mapping: Arc<Mapping>, offset: usize) -> io::Result<Self> {
        let stopped = Arc::new(AtomicBool::new(false));
        let (report, outcome) = mpsc::channel();
        let is_stopped = Arc::clone(&stopped);
        let hold = move || {
            // Signals must go to the program's own threads.
            let _ = SigSet::all().thread_block();
            let held = while_listed(mapping.region().get(offset), || {
                let _ = report.send(Ok(()));
                // This can take tens of milliseconds, which start-up need not wait for.
                accept_heavy_fences();
                while !is_stopped.load(Acquire) {
                    thread::park();
                }
            });
            let _ = report.send(held);
        };
        let handle = thread::Builder::new().name("symcoll-alive".into()).spawn(hold)?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Self { thread: handle.thread().clone(), stopped })
    }
}

impl Drop for LivenessFutex {
    fn drop(&mut self) {
        self.stopped.store(true, Release);
        self.thread.unpark();
    }
}

/// Runs `body` with `futex` as this thread's only robust futex, and then marks it as ended.
fn while_listed(futex: &AtomicU32, body: impl FnOnce()) -> io::Result<()> {
    let mut list = RobustList { first: 0, node_to_word: 0, pending: 0, node: 0 };
    let node = (&raw const list.node).addr();
    list.first = node;
    list.node = (&raw const list).addr();
    list.node_to_word = futex.as_ptr().addr().wrapping_sub(node) as isize;
    futex.store(nix::unistd::gettid().as_raw() as u32, Release);

    let (mut libc_list, mut libc_bytes) = (0usize, 0usize);
    // SAFETY: the first call fills two locals. The list and the word outlive the second's effect.
    unsafe {
        Errno::result(syscall(SYS_get_robust_list, 0, &raw mut libc_list, &raw mut libc_bytes))?;
        Errno::result(syscall(SYS_set_robust_list, &raw const list, HEAD_BYTES))?;
    }
    body();
    futex.store(FUTEX_OWNER_DIED, Release);
    // SAFETY: this puts back the list that the C library made for this thread.
    unsafe { syscall(SYS_set_robust_list, libc_list, HEAD_BYTES) };
    Ok(())
}
