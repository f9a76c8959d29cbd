//! Carries failures between a rank's kernels and its team.
//!
//! A kernel cannot ask whether a peer is alive, and a team cannot see what a kernel found. So a
//! slow kernel leaves word in host memory, and a thread reads it, and tells the kernel when to stop.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use strum::VariantArray;
use symcoll_core::{Cmp, DType, Signature, Unmet, lock, spawn_quietly};
use symcoll_device::MAX_RANKS;
use symcoll_device::calls::OUT_OF_BOUNDS;
use symcoll_gpu::HostStatus;
use symcoll_gpu::layout::{NONE, Status, join_signature};
use symcoll_runtime::{CallSite, Group, StallDetector};

use crate::{Cause, Error, Result};

const TICK: Duration = Duration::from_millis(10);

pub(super) struct Watchdog {
    pub monitor: Arc<Monitor>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

pub(super) struct Monitor {
    pub status: HostStatus,
    group: Arc<Group>,
    has_logged: Mutex<bool>,
}

impl Watchdog {
    pub fn start(status: HostStatus, group: Arc<Group>) -> Result<Self> {
        let (monitor, (stop, stopped)) =
            (Arc::new(Monitor { status, group, has_logged: false.into() }), mpsc::channel());
        let shared = Arc::clone(&monitor);
        let run = move || {
            let mut stall_detector = StallDetector::default();
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                shared.review(&mut stall_detector);
                let _ = shared.check();
            }
        };
        let thread = spawn_quietly("watchdog", run)?;
        Ok(Self { monitor, thread: Some((stop, thread)) })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Monitor {
    /// The team's failure, after taking in any that a kernel has reported.
    pub fn check(&self) -> Result<()> {
        if self.group.check().is_ok() && self.status.problem.load(Acquire) != 0 {
            self.group.fail(self.site(), self.reported());
        }
        self.group.check().map_err(|halted| {
            let error = self.group.error(halted);
            // A forked child does not have the status page.
            if !self.group.is_inherited() {
                self.status.aborted.store(1, Relaxed);
                self.log_before_trap(&error);
            }
            error
        })
    }

    /// The driver's own error will say only that a kernel faulted.
    fn log_before_trap(&self, error: &Error) {
        let mut has_logged = lock(&self.has_logged);
        if self.status.trap.load(Acquire) == Status::TRAP_PENDING {
            if !std::mem::replace(&mut *has_logged, true) {
                self.group.log_fatal(error, "the GPU's context is being failed");
            }
            self.status.trap.store(Status::TRAP_LOGGED, Relaxed);
        }
    }

    fn review(&self, stall_detector: &mut StallDetector) {
        let is_stalled = |&awaited: &usize| self.status.stalled[awaited].swap(0, Relaxed) != 0;
        let peer = |rank| Some(rank).filter(|&rank| rank < MAX_RANKS);
        let awaited = Vec::from_iter((0..=MAX_RANKS).filter(is_stalled).map(peer));
        stall_detector.review(&self.group, self.site(), &awaited);
    }

    fn site(&self) -> CallSite {
        let [head, number] = self.status.call.each_ref().map(|word| word.load(Relaxed));
        match (head, self.status.problem.load(Relaxed)) {
            (_, Status::OUT_OF_BOUNDS) => "a one-sided call".into(),
            (NONE, _) => "wait_until".into(),
            _ => CallSite { call: Signature([head, 0, 0]).kind().into(), sequence: Some(number) },
        }
    }

    fn reported(&self) -> Cause {
        let (rank, [peer, a, b, c, d, w, x, y, z]) =
            (self.group.rank(), self.status.details.each_ref().map(|word| word.load(Relaxed)));
        let aborted = |reason: &str| Cause::Aborted { rank, reason: reason.into() };
        match self.status.problem.load(Relaxed) {
            Status::TIMEOUT => {
                let awaited = Vec::from_iter(Some(peer as usize).filter(|&peer| peer < MAX_RANKS));
                self.group.timed_out(self.site(), awaited, unmet([a, b, c, d, w, x, y]))
            }
            Status::MISMATCH => Cause::mismatch(
                (rank, Signature(join_signature([a, b, c, d]))),
                (peer as usize, Signature(join_signature([w, x, y, z]))),
            ),
            Status::OUT_OF_BOUNDS => aborted(OUT_OF_BOUNDS),
            _ => {
                // That peer's own watchdog is about to say why.
                thread::sleep(5 * TICK);
                aborted("a peer's kernel gave up")
            }
        }
    }
}

/// Decodes the header's `detail::Unmet`.
fn unmet([size, is_float, is_signed, cmp, operand, seen, index]: [u64; 7]) -> Option<Unmet> {
    let is_like = |dtype: &&DType| {
        let has_sign = !matches!(dtype, DType::U8 | DType::U16 | DType::U32 | DType::U64);
        (dtype.size() as u64, !dtype.is_integer(), has_sign)
            == (size, is_float != 0, is_signed != 0)
    };
    Some(Unmet {
        index: (index != NONE).then_some(index as usize),
        dtype: *DType::VARIANTS.iter().find(is_like)?,
        cmp: Cmp::from_repr(cmp as usize)?,
        operand,
        seen,
    })
}
