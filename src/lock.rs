//! A fair lock across ranks, built on the atomics.

use crate::{Cmp, Context, Result, Team, Window};

/// On rank 0, the next ticket to give out.
const NEXT: usize = 0;
/// On every rank, the ticket whose turn it is. It has a cache line of its own.
const SERVING: usize = 16;

/// A lock that ranks, and their threads, get in the order in which they ask.
///
/// If its holder dies, those that wait for it get the team's error.
///
/// ```
/// # let world = symcoll::init()?;
/// let (lock, total) = (world.lock()?, world.window::<u32>(1)?);
/// let guard = lock.acquire()?;
/// world.put_one(total.at(0), world.get_one(total.at(0), 0)? + 1, 0)?;
/// drop(guard);
/// # Ok::<(), symcoll::Error>(())
/// ```
pub struct Lock {
    context: Context,
    tickets: Window<u64>,
}

/// Holds a [`Lock`]. Dropping it completes this thread's writes, and passes the lock on.
#[must_use = "the lock is released when this is dropped"]
pub struct LockGuard<'a> {
    lock: &'a Lock,
    ticket: u64,
}

impl Team {
    /// Makes a lock that all members share. This is a collective call.
    pub fn lock(&self) -> Result<Lock> {
        Ok(Lock { context: self.context(), tickets: self.window(SERVING + 1)? })
    }
}

impl Lock {
    /// Waits for the lock.
    pub fn acquire(&self) -> Result<LockGuard<'_>> {
        let ticket = self.context.atomic(self.tickets.at(NEXT), 0).fetch_add(1)?;
        self.tickets.wait_until(SERVING, Cmp::Eq, ticket)?;
        Ok(LockGuard { lock: self, ticket })
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub fn try_acquire(&self) -> Result<Option<LockGuard<'_>>> {
        let ticket = self.tickets.fetch(SERVING)?;
        let next = self.context.atomic(self.tickets.at(NEXT), 0);
        if next.compare_exchange(ticket, ticket + 1)?.is_ok() {
            return Ok(Some(LockGuard { lock: self, ticket }));
        }
        // A test fails if the holder has died, which a caller that keeps trying needs to know.
        self.tickets.test(SERVING, Cmp::Gt, ticket).map(|_| None)
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let Lock { context, tickets } = self.lock;
        // The next holder may release before this loop ends, so the count must not go back.
        let announce =
            |rank| context.atomic(tickets.at(SERVING), rank).fetch_max(self.ticket + 1).map(drop);
        // These fail only on a failed team, where every waiter has its error already.
        let _ = context.quiet().and_then(|()| (0..context.size()).try_for_each(announce));
    }
}
