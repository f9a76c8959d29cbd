//! Finds the ranks that are late for a collective, as opposed to those that are waiting for them.
//!
//! A rank in a slow wait keeps publishing whom it is waiting for. Following those edges leads to
//! ranks that publish nothing, because they are computing or stopped.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{SystemTime, UNIX_EPOCH};

use symcoll_core::{Cause, Timeout, Unmet};

use crate::{CallSite, Group};

/// A rank that has not renewed its list for this many milliseconds is stopped.
const STALE: u64 = 500;

impl Group {
    /// The cause for a wait at `site` that has timed out, while it was waiting for `awaited`.
    pub fn timed_out(&self, site: CallSite, awaited: Vec<usize>, unmet: Option<Unmet>) -> Cause {
        let Timeout { limit: after, source } = self.attributed_timeout();
        let awaited = self.late_ranks(site, awaited);
        Cause::Timeout { rank: self.rank(), after, set_by: source.into(), awaited, unmet }
    }

    /// Tells the peers whom this rank's collective is waiting for, if anyone.
    pub(crate) fn publish_wait(&self, awaited: &[usize]) {
        if let Some(remote) = self.remote() {
            return remote.set_waiting(!awaited.is_empty());
        }
        let member = self.member(self.local_rank);
        for (index, word) in member.awaited.iter().enumerate() {
            let ranks = awaited.iter().filter(|&rank| rank / 64 == index);
            word.store(ranks.fold(0, |bits, rank| bits | 1 << (rank % 64)), Relaxed);
        }
        member.awaited_at.store(if awaited.is_empty() { 0 } else { now() }, Release);
    }

    /// The ranks that hold up a wait at `site` for `awaited`.
    pub(crate) fn late_ranks(&self, site: CallSite, awaited: Vec<usize>) -> Vec<usize> {
        let late = match (site.sequence, self.remote()) {
            (None, _) => Vec::new(),
            (Some(_), Some(remote)) => remote.missing_ranks(),
            (Some(_), None) => self.follow_waits(&awaited),
        };
        if late.is_empty() { awaited } else { late }
    }

    fn follow_waits(&self, awaited: &[usize]) -> Vec<usize> {
        let (mut is_seen, mut queue, mut late) =
            (vec![false; self.size()], awaited.to_vec(), Vec::new());
        is_seen[self.rank()] = true;
        while let Some(rank) = queue.pop() {
            let member = self.member(rank);
            if std::mem::replace(&mut is_seen[rank], true) {
                continue;
            }
            if member.awaited_at.load(Acquire).abs_diff(now()) > STALE {
                late.push(rank);
                continue;
            }
            let is_awaited =
                |&other: &usize| member.awaited[other / 64].load(Relaxed) >> (other % 64) & 1 == 1;
            queue.extend((0..self.size()).filter(is_awaited));
        }
        late.sort();
        late
    }
}

/// Unlike the monotonic clock, this one is the same in every time namespace.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
