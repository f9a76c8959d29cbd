//! Drives a team's mailbox: from whichever thread waits, and from a helper when none does.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use symcoll_collectives::mailbox::{Mailbox, Receipt, Storage, Ticket};
use symcoll_core::{Halted, lock};
use symcoll_cpu::{Group, SharedPipes};

use crate::Result;
use crate::helper::Helper;

/// A buffer that a request owns.
pub(crate) trait Owned: Any + Send {
    fn source(&self) -> Option<&[u8]> {
        None
    }

    fn target(&mut self) -> Option<&mut [u8]> {
        None
    }
}

/// The buffers of a blocking call, which only its own thread can reach.
#[derive(Default)]
pub(crate) struct Borrowed<'a> {
    pub source: Option<(Ticket, &'a [u8])>,
    pub target: Option<(Ticket, &'a mut [u8])>,
}

pub(crate) struct Post {
    group: Arc<Group>,
    office: Mutex<Office>,
    helper: Helper<Self>,
    is_helped: AtomicBool,
    /// Threads that are driving the mailbox. While there are any, the helper keeps out of the way.
    waiters: AtomicUsize,
    /// By peer and tag, the calls of `subteam_among` that have listed it.
    subteam_turns: Mutex<BTreeMap<(usize, u64), usize>>,
}

struct Office {
    mailbox: Mailbox,
    pipes: SharedPipes,
    owned: BTreeMap<Ticket, Box<dyn Owned>>,
    /// Requests that were dropped before they finished.
    orphans: Vec<Ticket>,
}

struct Reach<'a, 'b> {
    owned: &'a mut BTreeMap<Ticket, Box<dyn Owned>>,
    borrowed: &'a mut Borrowed<'b>,
}

impl Storage for Reach<'_, '_> {
    fn source(&mut self, ticket: Ticket) -> Option<&[u8]> {
        match self.borrowed.source {
            Some((own, bytes)) if own == ticket => Some(bytes),
            _ => self.owned.get(&ticket)?.source(),
        }
    }

    fn target(&mut self, ticket: Ticket) -> Option<&mut [u8]> {
        match &mut self.borrowed.target {
            Some((own, bytes)) if *own == ticket => Some(bytes),
            _ => self.owned.get_mut(&ticket)?.target(),
        }
    }
}

impl Post {
    pub fn new(group: Arc<Group>) -> Self {
        let office = Mutex::new(Office {
            mailbox: Mailbox::new(group.rank(), group.size()),
            pipes: SharedPipes::new(Arc::clone(&group)),
            owned: BTreeMap::new(),
            orphans: Vec::new(),
        });
        let (is_helped, waiters, subteam_turns) = Default::default();
        Self { group, office, helper: Helper::new(), is_helped, waiters, subteam_turns }
    }

    /// Counts one more call of `subteam_among` that lists `peer` under `tag`.
    pub fn next_subteam_turn(&self, peer: usize, tag: u64) -> usize {
        *lock(&self.subteam_turns).entry((peer, tag)).and_modify(|turn| *turn += 1).or_default()
    }

    /// Queues a send or a receive, which owns its buffer if it does not block.
    pub fn submit(
        &self,
        queue: impl FnOnce(&mut Mailbox) -> Ticket,
        buffer: Option<Box<dyn Owned>>,
    ) -> Ticket {
        let mut office = lock(&self.office);
        let ticket = queue(&mut office.mailbox);
        office.owned.extend(buffer.map(|buffer| (ticket, buffer)));
        ticket
    }

    /// Moves what can move now, and leaves the rest to the helper.
    pub fn dispatch(self: &Arc<Self>) -> Result<()> {
        let is_idle =
            self.advance(&mut Borrowed::default(), |mailbox| (!mailbox.is_busy()).then_some(()));
        if self.checked(is_idle.transpose())?.is_none() && !self.is_helped.swap(true, SeqCst) {
            self.helper.summon(self, Self::help)?;
        }
        Ok(())
    }

    /// Waits for a send or receive with `peer`, or with any rank.
    pub fn wait(
        &self,
        call: &'static str,
        ticket: Ticket,
        peer: Option<usize>,
        borrowed: &mut Borrowed,
    ) -> Result<Receipt> {
        self.drive(call, peer, borrowed, |mailbox| mailbox.take(ticket))
    }

    /// [`Self::wait`] that does not wait.
    pub fn poll(
        &self,
        call: &'static str,
        ticket: Ticket,
        peer: Option<usize>,
    ) -> Result<Option<Receipt>> {
        let look = || self.advance(&mut Borrowed::default(), |mailbox| mailbox.take(ticket));
        self.checked(self.group.test_at_home(call, peer, look).and_then(Option::transpose))
    }

    /// Waits until every send has left this rank's buffers.
    pub fn finish_sending(&self) -> Result<()> {
        while let Some(peer) = { lock(&self.office).mailbox.next_addressee() } {
            let is_served =
                |mailbox: &mut Mailbox| (mailbox.next_addressee() != Some(peer)).then_some(());
            self.drive("send", Some(peer), &mut Borrowed::default(), is_served)?;
        }
        Ok(())
    }

    /// Gives back the buffer of a request that has finished.
    pub fn collect(&self, ticket: Ticket) -> Option<Box<dyn Owned>> {
        lock(&self.office).owned.remove(&ticket)
    }

    /// Lets a request finish with nobody waiting for it.
    pub fn orphan(&self, ticket: Ticket) {
        if !self.group.is_inherited() {
            lock(&self.office).orphans.push(ticket);
            self.advance(&mut Borrowed::default(), |_| Some(()));
        }
    }

    fn drive<R>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        borrowed: &mut Borrowed,
        mut look: impl FnMut(&mut Mailbox) -> Option<R>,
    ) -> Result<R> {
        self.waiters.fetch_add(1, SeqCst);
        let found = self.group.wait_at_home(call, peer, || self.advance(borrowed, &mut look));
        if self.waiters.fetch_sub(1, SeqCst) == 1 && self.is_helped.load(SeqCst) {
            self.group.wake_own_threads();
        }
        self.checked(found.flatten())
    }

    /// Moves messages until `look` finds something or nothing more can move.
    fn advance<R>(
        &self,
        borrowed: &mut Borrowed,
        mut look: impl FnMut(&mut Mailbox) -> Option<R>,
    ) -> Option<Result<R, Halted>> {
        if self.group.is_inherited() {
            return Some(Err(Halted));
        }
        let Office { mailbox, pipes, owned, orphans } = &mut *lock(&self.office);
        loop {
            // Once the team has failed, a blocking call may have returned with its ticket queued.
            let moved = self
                .group
                .check()
                .and_then(|()| mailbox.advance(pipes, &mut Reach { owned, borrowed }));
            orphans.retain(|&ticket| {
                mailbox.take(ticket).and_then(|_| owned.remove(&ticket)).is_none()
            });
            // This may have finished another thread's message.
            if moved == Ok(true) && self.waiters.load(SeqCst) > 0 {
                self.group.wake_own_threads();
            }
            match (look(mailbox), moved) {
                (Some(found), _) => return Some(Ok(found)),
                (None, Ok(true)) => {}
                (None, Ok(false)) => return None,
                (None, Err(halted)) => return Some(Err(halted)),
            }
        }
    }

    fn help(this: &Arc<Self>) {
        let is_abandoned = || Arc::strong_count(this) == 1;
        this.group.idle_at_home(|| {
            // Cleared under the lock, so that whoever submits next summons the helper again.
            let retire = |mailbox: &mut Mailbox| {
                (!mailbox.is_busy()).then(|| this.is_helped.store(false, SeqCst))
            };
            is_abandoned()
                || (this.waiters.load(SeqCst) == 0
                    && this.advance(&mut Borrowed::default(), retire).is_some())
        });
        // Nobody can collect a receive now, but peers may be waiting for the sends.
        if is_abandoned() {
            let _ = this.finish_sending();
        }
    }

    fn checked<R>(&self, outcome: Result<R, Halted>) -> Result<R> {
        outcome.map_err(|halted| self.group.error(halted))
    }
}
