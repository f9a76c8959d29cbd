//! The proxy thread's record of one stream: where it may stop, and how far it has run.
//!
//! Before each task that may block, the stream writes an increasing *sequence number* to its
//! *progress* word. For a proxy operation, it then waits until the proxy writes the same number to
//! its *gate* word.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use symcoll_core::Result;
use symcoll_core::executor::LINE;
use symcoll_device::calls::Query;
use symcoll_runtime::CallSite;

use crate::host_copier::HostCopier;
use crate::queue::Until;

/// Work for the proxy thread, which repeats it until it returns true.
pub(crate) type ProxyOperation = Arc<dyn Fn(&HostCopier) -> Result<bool> + Send + Sync>;

/// Why a stream stops.
#[derive(Clone)]
pub(crate) enum Reason {
    /// The runtime's value wait on the word at an address.
    Word(u64, Until),
    ProxyOperation(ProxyOperation),
}

#[derive(Clone)]
pub(crate) struct Stop {
    pub sequence: u64,
    pub site: CallSite,
    /// The one-sided wait that it is part of, for the message of a timeout.
    pub query: Option<Query>,
    pub is_borrowed: bool,
    pub reason: Reason,
}

#[derive(Default)]
pub(crate) struct StreamProgress {
    pub stream: usize,
    /// Held while work is put on the stream, so that sequence numbers are in stream order.
    pub enqueuing: Arc<Mutex<()>>,
    /// The latest sequence number given out.
    pub issued: u64,
    /// The latest one that the stream has been seen to write.
    pub reached: u64,
    pub stops: VecDeque<Stop>,
}

impl StreamProgress {
    /// Whether the stream has finished with its words, so that they can be given to another.
    pub fn is_idle(&self) -> bool {
        self.reached == self.issued
            && self.stops.is_empty()
            && Arc::strong_count(&self.enqueuing) == 1
    }

    /// Records the value of the progress word, and returns the stop at which the stream is waiting,
    /// if any.
    pub fn locate(&mut self, reached: u64) -> Option<Stop> {
        self.reached = reached;
        while self.stops.pop_front_if(|stop| stop.sequence < reached).is_some() {}
        self.stops.front().filter(|stop| stop.sequence == reached).cloned()
    }

    pub fn has_operation(&self) -> bool {
        self.stops.iter().any(|stop| matches!(stop.reason, Reason::ProxyOperation(_)))
    }
}

/// The addresses of a stream's words, each in a cache line of its own.
#[derive(Clone, Copy)]
pub(crate) struct Words {
    pub progress: u64,
    pub gate: u64,
}

impl Words {
    pub const BYTES: usize = 2 * LINE;

    pub fn of(start: u64, index: usize) -> Self {
        let [progress, gate] =
            [0, 1].map(|line| start + (index * Self::BYTES + line * LINE) as u64);
        Self { progress, gate }
    }
}
