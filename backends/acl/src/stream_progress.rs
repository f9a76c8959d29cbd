//! What the host thread knows of one stream: where it may stop, and how far it has come.
//!
//! A stream writes a growing *ticket* to its track's *progress* word before each place where it may
//! stop. At an errand it then waits for the same ticket in the *gate* word, which the host writes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use symcoll_core::Result;
use symcoll_core::executor::LINE;
use symcoll_device::calls::Query;
use symcoll_runtime::CallSite;

use crate::host_copier::HostCopier;
use crate::queue::Until;

/// Work for the host, which it repeats until this returns true.
pub(crate) type ProxyOperation = Arc<dyn Fn(&HostCopier) -> Result<bool> + Send + Sync>;

/// Why a stream stops.
#[derive(Clone)]
pub(crate) enum Reason {
    /// It waits by itself, for the word at an address.
    Word(u64, Until),
    ProxyOperation(ProxyOperation),
}

#[derive(Clone)]
pub(crate) struct Stop {
    pub ticket: u64,
    pub site: CallSite,
    /// The wait that it is part of, if it is.
    pub query: Option<Query>,
    pub is_borrowed: bool,
    pub reason: Reason,
}

#[derive(Default)]
pub(crate) struct StreamProgress {
    pub stream: usize,
    /// Held while work is put on the stream, so that tickets are in its order.
    pub turn: Arc<Mutex<()>>,
    pub issued: u64,
    /// The latest ticket that the stream has been seen to write.
    pub reached: u64,
    pub stops: VecDeque<Stop>,
}

impl StreamProgress {
    /// Whether its stream is done with its words, so that another may have them.
    pub fn is_idle(&self) -> bool {
        self.reached == self.issued && self.stops.is_empty() && Arc::strong_count(&self.turn) == 1
    }

    /// Takes in the progress word, and returns the stop at which the stream stands, if it does.
    pub fn locate(&mut self, reached: u64) -> Option<Stop> {
        self.reached = reached;
        while self.stops.pop_front_if(|stop| stop.ticket < reached).is_some() {}
        self.stops.front().filter(|stop| stop.ticket == reached).cloned()
    }

    pub fn has_operation(&self) -> bool {
        self.stops.iter().any(|stop| matches!(stop.reason, Reason::ProxyOperation(_)))
    }
}

/// The addresses of a track's words, each in a cache line of its own.
#[derive(Clone, Copy)]
pub(crate) struct Words {
    pub progress: u64,
    pub gate: u64,
}

impl Words {
    pub const BYTES: usize = 2 * LINE;

    pub fn of(start: u64, track: usize) -> Self {
        let [progress, gate] =
            [0, 1].map(|line| start + (track * Self::BYTES + line * LINE) as u64);
        Self { progress, gate }
    }
}
