//! One rank's end of the network, which all its teams and threads share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, MutexGuard, OnceLock};

use nix::sys::eventfd::EventFd;
use symcoll_core::{Cause, Settings, lock};
use symcoll_runtime::{CallSite, Member, Waker};

use crate::frame::{Control, Frame, Kind, Request};
use crate::keepalives::Keepalives;
use crate::team_state::{PendingError, TeamState};
use crate::windows::Windows;
use crate::wire::{Arrival, Wire};

pub struct State {
    pub wire: Wire,
    pub windows: Windows,
    /// By id.
    pub teams: BTreeMap<u64, TeamState>,
    /// The teams that this rank has left, whose frames it drops.
    pub retired: BTreeSet<u64>,
    /// By id, for the requests that are still being waited for.
    pub replies: BTreeMap<u64, Option<Frame>>,
    request_ids: u64,
    /// The teams that have a pending error.
    pub with_errors: Vec<u64>,
    arrivals: Vec<Arrival>,
}

pub struct Node {
    pub rank: usize,
    pub settings: Settings,
    pub keepalives: Keepalives,
    /// By world rank.
    pub pids: Vec<u32>,
    pub bell: OnceLock<Waker>,
    /// Set by a thread that is polling the network, so that the server thread does not compete with
    /// it.
    pub is_driven: AtomicBool,
    /// Whether the server thread is sleeping for that reason, and the eventfd that wakes it.
    pub is_parked: AtomicBool,
    pub wakeup: EventFd,
    /// Whether any of its teams has failed.
    pub has_failed: AtomicBool,
    state: Mutex<State>,
}

impl Node {
    pub fn new(
        rank: usize,
        settings: Settings,
        wire: Wire,
        keepalives: Keepalives,
        pids: Vec<u32>,
        wakeup: EventFd,
    ) -> Self {
        let (windows, teams, retired, replies, with_errors, arrivals) = Default::default();
        let state = Mutex::new(State {
            wire,
            windows,
            teams,
            retired,
            replies,
            request_ids: 0,
            with_errors,
            arrivals,
        });
        let (bell, is_driven, is_parked, has_failed) = Default::default();
        Self {
            rank,
            settings,
            keepalives,
            pids,
            bell,
            is_driven,
            is_parked,
            wakeup,
            has_failed,
            state,
        }
    }

    /// Whether this process is a forked child of the rank.
    pub fn is_inherited(&self) -> bool {
        self.pids[self.rank] != std::process::id()
    }

    /// Runs `work` under the lock, and then handles any pending errors without it.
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

    /// Polls the network, and returns whether anything happened.
    pub fn progress(&self) -> bool {
        let has_moved = self.with(State::progress);
        if has_moved {
            self.ring();
        }
        has_moved
    }

    pub fn ring(&self) {
        self.bell.get().into_iter().for_each(Waker::ring);
    }

    /// Leaves polling to the server thread, because the caller is about to sleep.
    pub fn rest(&self) {
        self.is_driven.store(false, SeqCst);
        if self.is_parked.load(SeqCst) {
            self.wake_server();
        }
    }

    pub fn wake_server(&self) {
        // The write fails only if the counter is full, and then the server is awake already.
        let _ = self.wakeup.write(1);
    }

    /// Releases the lock, and then fails the teams that have pending errors. That sends frames,
    /// which takes the lock.
    fn unlock(&self, mut state: MutexGuard<State>) {
        state.wire.broken.drain(..).for_each(|peer| self.keepalives.suspect(peer));
        if let Some(error) = state.wire.shortage.take() {
            let State { teams, with_errors, .. } = &mut *state;
            for (&id, state) in teams.iter_mut().filter(|(_, state)| state.pending_error.is_none())
            {
                state.pending_error = Some(PendingError::Exhausted(error.to_string()));
                with_errors.push(id);
            }
        }
        let mut errors = Vec::new();
        for id in std::mem::take(&mut state.with_errors) {
            // The error stays pending, so that a thread which overtakes this one acts on it too.
            let state = state.teams.get(&id);
            errors.extend(
                state.and_then(|state| Some((state.group.upgrade()?, state.pending_error.clone()))),
            );
        }
        drop(state);
        for (group, pending_error) in errors {
            self.has_failed.fetch_or(pending_error.is_some(), Relaxed);
            match pending_error {
                Some(PendingError::Failed(failure)) => group.adopt(&failure),
                Some(PendingError::Exhausted(reason)) => {
                    group.fail("a transfer".into(), Cause::Aborted { rank: group.rank(), reason });
                }
                Some(PendingError::Mismatch { peer, call_id: (call, theirs), own }) => {
                    let peer =
                        group.world_ranks().iter().take_while(|&&member| member != peer).count();
                    let site = CallSite { call: own.kind().into(), sequence: Some(call) };
                    group.fail(site, Cause::mismatch((group.rank(), own), (peer, theirs)));
                }
                None => {}
            }
        }
    }
}

impl State {
    /// Sends a request, and returns its id.
    pub fn ask(&mut self, peer: usize, request: Request) -> u64 {
        self.request_ids += 1;
        self.replies.insert(self.request_ids, None);
        self.wire.send(peer, Kind::Request { request_id: self.request_ids, request }, &[]);
        self.request_ids
    }

    /// The reply to a request, if it has arrived.
    pub fn reply(&mut self, request_id: u64) -> Option<Frame> {
        let frame = self.replies.get_mut(&request_id)?.take()?;
        self.replies.remove(&request_id);
        Some(frame)
    }

    fn progress(&mut self) -> bool {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        let has_moved = self.wire.poll(&mut arrivals);
        arrivals.drain(..).for_each(|arrival| self.handle(arrival));
        self.arrivals = arrivals;
        has_moved
    }

    fn handle(&mut self, Arrival { source, kind, frame }: Arrival) {
        match kind {
            Kind::Hello => {}
            Kind::Put { target, signal } => {
                self.windows.put(target, frame.payload(), signal);
                self.wire.recycle(frame);
            }
            Kind::Request { request_id, request } => {
                self.windows.answer(&mut self.wire, source, request_id, request)
            }
            Kind::Reply { request_id } => {
                self.replies.get_mut(&request_id).map_or((), |reply| *reply = Some(frame))
            }
            Kind::Dropped { key } => {
                self.windows.release(|window, _, holder| (window, holder) == (key, source))
            }
            Kind::Team { id, control } => {
                match control {
                    Control::Flags { flags, .. } if flags & Member::CLOSED != 0 => {
                        self.windows.release(|_, team, holder| (team, holder) == (id, source))
                    }
                    Control::Failed => self.windows.fail(id),
                    _ => {}
                }
                if !self.retired.contains(&id) {
                    let state = self.teams.entry(id).or_default();
                    state.handle(&mut self.wire, id, source, control, frame);
                    self.with_errors.extend(state.pending_error.is_some().then_some(id));
                }
            }
        }
    }
}
