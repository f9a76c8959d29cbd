//! One rank's end of the network, which all its teams and threads share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, MutexGuard, OnceLock};

use nix::sys::eventfd::EventFd;
use symcoll_core::{Cause, Settings, lock};
use symcoll_cpu::{Bell, Member, Site};

use crate::books::{Alert, Book};
use crate::frame::{Frame, Kind, News, Request};
use crate::lifelines::Lifelines;
use crate::windows::Windows;
use crate::wire::{Arrival, Wire};

pub struct State {
    pub wire: Wire,
    pub windows: Windows,
    /// By id.
    pub teams: BTreeMap<u64, Book>,
    /// The teams that this rank has left, whose frames it drops.
    pub retired: BTreeSet<u64>,
    /// By ticket, for the requests that are still waited for.
    pub replies: BTreeMap<u64, Option<Frame>>,
    tickets: u64,
    /// The teams that have an alert.
    pub alerted: Vec<u64>,
    arrivals: Vec<Arrival>,
}

pub struct Node {
    pub rank: usize,
    pub settings: Settings,
    pub lifelines: Lifelines,
    /// By world rank.
    pub pids: Vec<u32>,
    pub bell: OnceLock<Bell>,
    /// Set by a caller that polls, so that the server keeps out of its way.
    pub is_driven: AtomicBool,
    /// Whether the server is doing so, and how to make it look again.
    pub is_parked: AtomicBool,
    pub nudge: EventFd,
    /// Whether any of its teams has failed.
    pub has_failed: AtomicBool,
    state: Mutex<State>,
}

impl Node {
    pub fn new(
        rank: usize,
        settings: Settings,
        wire: Wire,
        lifelines: Lifelines,
        pids: Vec<u32>,
        nudge: EventFd,
    ) -> Self {
        let (windows, teams, retired, replies, alerted, arrivals) = Default::default();
        let state = Mutex::new(State {
            wire,
            windows,
            teams,
            retired,
            replies,
            tickets: 0,
            alerted,
            arrivals,
        });
        let (bell, is_driven, is_parked, has_failed) = Default::default();
        Self {
            rank,
            settings,
            lifelines,
            pids,
            bell,
            is_driven,
            is_parked,
            nudge,
            has_failed,
            state,
        }
    }

    /// Whether this process is a forked child of the rank.
    pub fn is_inherited(&self) -> bool {
        self.pids[self.rank] != std::process::id()
    }

    /// Works on the state, and then does what that may not be locked for.
    pub fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let had_backlog = state.wire.has_backlog();
        let outcome = work(&mut state);
        if state.wire.has_backlog() && !had_backlog {
            self.wake_server();
        }
        self.unlock(state);
        outcome
    }

    /// Takes in whatever has come, and says whether anything happened.
    pub fn progress(&self) -> bool {
        let has_moved = self.with(State::progress);
        if has_moved {
            self.ring();
        }
        has_moved
    }

    pub fn ring(&self) {
        self.bell.get().into_iter().for_each(Bell::ring);
    }

    /// Hands the network back to the server, for a caller that is about to sleep.
    pub fn rest(&self) {
        self.is_driven.store(false, SeqCst);
        if self.is_parked.load(SeqCst) {
            self.wake_server();
        }
    }

    pub fn wake_server(&self) {
        // It fails only if the count is full, and so the server is awake.
        let _ = self.nudge.write(1);
    }

    /// Failing a team sends frames, and so comes after the lock.
    fn unlock(&self, mut state: MutexGuard<State>) {
        state.wire.broken.drain(..).for_each(|peer| self.lifelines.suspect(peer));
        if let Some(error) = state.wire.shortage.take() {
            let State { teams, alerted, .. } = &mut *state;
            for (&id, book) in teams.iter_mut().filter(|(_, book)| book.alert.is_none()) {
                book.alert = Some(Alert::Exhausted(error.to_string()));
                alerted.push(id);
            }
        }
        let mut alerts = Vec::new();
        for id in std::mem::take(&mut state.alerted) {
            // The alert stays, so that a thread which overtakes this one acts on it too.
            let book = state.teams.get(&id);
            alerts.extend(book.and_then(|book| Some((book.group.upgrade()?, book.alert.clone()))));
        }
        drop(state);
        for (group, alert) in alerts {
            self.has_failed.fetch_or(alert.is_some(), Relaxed);
            match alert {
                Some(Alert::Failed(failure)) => group.adopt(&failure),
                Some(Alert::Exhausted(reason)) => {
                    group.fail("a transfer".into(), Cause::Aborted { rank: group.rank(), reason });
                }
                Some(Alert::Mismatch { peer, claim: (call, theirs), own }) => {
                    let peer =
                        group.world_ranks().iter().take_while(|&&member| member != peer).count();
                    let site = Site { call: own.kind().into(), sequence: Some(call) };
                    group.fail(site, Cause::mismatch((group.rank(), own), (peer, theirs)));
                }
                None => {}
            }
        }
    }
}

impl State {
    /// Sends a request, and returns its ticket.
    pub fn ask(&mut self, peer: usize, request: Request) -> u64 {
        self.tickets += 1;
        self.replies.insert(self.tickets, None);
        self.wire.send(peer, Kind::Request { ticket: self.tickets, request }, &[]);
        self.tickets
    }

    /// The reply to a request, if it has come.
    pub fn reply(&mut self, ticket: u64) -> Option<Frame> {
        let frame = self.replies.get_mut(&ticket)?.take()?;
        self.replies.remove(&ticket);
        Some(frame)
    }

    fn progress(&mut self) -> bool {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        let has_moved = self.wire.poll(&mut arrivals);
        arrivals.drain(..).for_each(|arrival| self.take_in(arrival));
        self.arrivals = arrivals;
        has_moved
    }

    fn take_in(&mut self, Arrival { source, kind, frame }: Arrival) {
        match kind {
            Kind::Hello => {}
            Kind::Put { target, signal } => {
                self.windows.put(target, frame.payload(), signal);
                self.wire.recycle(frame);
            }
            Kind::Request { ticket, request } => {
                self.windows.answer(&mut self.wire, source, ticket, request)
            }
            Kind::Reply { ticket } => {
                self.replies.get_mut(&ticket).map_or((), |reply| *reply = Some(frame))
            }
            Kind::Dropped { key } => {
                self.windows.release(|window, _, holder| (window, holder) == (key, source))
            }
            Kind::Team { id, news } => {
                match news {
                    News::Flags { flags, .. } if flags & Member::CLOSED != 0 => {
                        self.windows.release(|_, team, holder| (team, holder) == (id, source))
                    }
                    News::Failed => self.windows.fail(id),
                    _ => {}
                }
                if !self.retired.contains(&id) {
                    let book = self.teams.entry(id).or_default();
                    book.hear(&mut self.wire, id, source, news, frame);
                    self.alerted.extend(book.alert.is_some().then_some(id));
                }
            }
        }
    }
}
