//! The host thread. It runs the errands at which streams stop, and watches every wait, since a
//! value wait has no timeout. Once the team has failed, it releases them all, or ends the process if
//! one is on a borrowed stream, whose later work would consume garbage.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use symcoll_core::executor::LINE;
use symcoll_core::{Cause, Error, Result, lock, spawn_quietly};
use symcoll_device::calls::Query;
use symcoll_device::{Allocation, Device, MAX_RANKS, Stream, StreamInner};
use symcoll_runtime::host::exit::exit_now;
use symcoll_runtime::{CallSite, Group, StallDetector};

use crate::host_copier::HostCopier;
use crate::queue::{DevicePointer, Queue, Until};
use crate::stream_progress::{ProxyOperation, Reason, Stop, StreamProgress, Words};
use crate::{Npu, staging};

/// The most streams that have a team's work under way at once.
const MAX_TRACKS: usize = 2048;
/// The time between checks on the peers.
const TICK: Duration = Duration::from_millis(10);
/// The longest pause between looks at an errand.
const POLL: Duration = Duration::from_millis(1);

/// How long a release waits for a stopped peer to hear of the failure.
const ACKNOWLEDGEMENT: Duration = Duration::from_secs(1);

/// The call in which a stream stops, and the query if it is a wait on a signal.
type Caller = (CallSite, Option<Query>);

/// A collective's wait for its peers' flags.
#[derive(Clone)]
pub(crate) struct FlagWait {
    pub site: CallSite,
    pub ranks: Range<usize>,
    pub progress: u64,
    /// What this rank's own flag holds once its stream has come this far.
    pub after: u64,
    pub is_borrowed: bool,
}

#[derive(Default)]
struct ProxyState {
    tracks: Vec<StreamProgress>,
    flag_waits: VecDeque<FlagWait>,
    has_new_work: bool,
    is_dismissed: bool,
}

pub(crate) struct Proxy {
    group: Arc<Group>,
    shared: Arc<(Mutex<ProxyState>, Condvar)>,
    thread: Option<JoinHandle<()>>,
    words: Allocation,
}

impl Proxy {
    /// `flags` is the address of this rank's own.
    pub fn start(
        npu: &'static Npu,
        host_copier: HostCopier,
        flags: u64,
        stream: &Stream,
    ) -> Result<Self> {
        let (words, shared) = (npu.allocate(MAX_TRACKS * Words::BYTES)?, Arc::default());
        stream.zero(words.address(), MAX_TRACKS * Words::BYTES)?;
        let ((stall_detectors, flag_wait), group) =
            (Default::default(), Arc::clone(&host_copier.group));
        let worker = Worker {
            is_releasing: false,
            shared: Arc::clone(&shared),
            host_copier,
            words: words.address(),
            flags,
            stall_detectors,
            flag_wait,
        };
        let thread = spawn_quietly("proxy", move || worker.run(npu))?;
        Ok(Self { group, shared, thread: Some(thread), words })
    }

    pub fn expect(&self, flag_wait: FlagWait) -> Result<()> {
        self.state_if_healthy().map(|mut state| state.flag_waits.push_back(flag_wait))
    }

    /// After a failure the host thread looks once at what is pending, so nothing may be added then.
    fn state_if_healthy(&self) -> Result<MutexGuard<'_, ProxyState>> {
        let state = lock(&self.shared.0);
        self.group.check().map(|()| state).map_err(|halted| self.group.error(halted))
    }

    /// Holds the stream until the host has done `operation`.
    pub fn operation(
        &self,
        queue: &Queue,
        caller: Caller,
        operation: ProxyOperation,
    ) -> Result<()> {
        self.on_track(queue, |mark, words| {
            let ticket = mark(Some((caller, Reason::ProxyOperation(operation))))?;
            queue.wait(words.gate, Until::Reaches(ticket))
        })
    }

    /// Has the stream wait by itself for each of `conditions` on `word`.
    pub fn wait(
        &self,
        queue: &Queue,
        caller: Caller,
        word: u64,
        conditions: &[Until],
    ) -> Result<()> {
        self.on_track(queue, |mark, _| {
            for &until in conditions {
                mark(Some((caller, Reason::Word(word, until))))?;
                queue.wait(word, until)?;
            }
            mark(None).map(drop)
        })
    }

    /// `tasks` gets a function that has the stream write its next ticket, and notes any stop there.
    fn on_track(
        &self,
        queue: &Queue,
        tasks: impl FnOnce(&dyn Fn(Option<(Caller, Reason)>) -> Result<u64>, Words) -> Result<()>,
    ) -> Result<()> {
        let ((state, new_work), stream) = (&*self.shared, queue.stream.addr());
        let (index, turn) = lock(state).assign(stream)?;
        let (_turn, words) = (lock(&turn), Words::of(self.words.address(), index));
        let mark = |stop: Option<(Caller, Reason)>| {
            let mut state = if stop.is_some() { self.state_if_healthy()? } else { lock(state) };
            if let Some((_, Reason::ProxyOperation(_))) = stop {
                state.has_new_work = true;
                new_work.notify_one();
            }
            let track = &mut state.tracks[index];
            track.issued += 1;
            let ticket = track.issued;
            let is_borrowed = queue.is_borrowed;
            track.stops.extend(stop.map(|((site, query), reason)| Stop {
                ticket,
                site,
                query,
                is_borrowed,
                reason,
            }));
            // A full stream blocks the caller until the host thread has made room in it.
            drop(state);
            queue.write(words.progress, ticket).map(|()| ticket)
        };
        tasks(&mark, words)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        lock(&self.shared.0).is_dismissed = true;
        self.shared.1.notify_one();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl ProxyState {
    fn assign(&mut self, stream: usize) -> Result<(usize, Arc<Mutex<()>>)> {
        let tracks = &mut self.tracks;
        let own = tracks.iter().position(|track| track.stream == stream);
        let index =
            own.or_else(|| tracks.iter().position(StreamProgress::is_idle)).unwrap_or(tracks.len());
        if index == MAX_TRACKS {
            return Err(Error::Exhausted(format!(
                "{MAX_TRACKS} streams have this team's work, which is the limit"
            )));
        }
        tracks.resize_with(tracks.len().max(index + 1), StreamProgress::default);
        tracks[index].stream = stream;
        Ok((index, Arc::clone(&tracks[index].turn)))
    }
}

struct Worker {
    shared: Arc<(Mutex<ProxyState>, Condvar)>,
    host_copier: HostCopier,
    words: u64,
    flags: u64,
    /// By track: the ticket at which it was last found waiting.
    stall_detectors: Vec<(u64, StallDetector)>,
    /// Likewise for the oldest meeting, by its progress.
    flag_wait: (u64, StallDetector),
    /// Whether the team has failed, and its streams may go on.
    is_releasing: bool,
}

impl Worker {
    fn run(mut self, npu: &Npu) {
        let (shared, group) = (Arc::clone(&self.shared), Arc::clone(&self.host_copier.group));
        let fail = |error: Error| {
            let cause = Cause::Aborted { rank: group.rank(), reason: error.to_string() };
            group.fail("a call on the device".into(), cause);
        };
        npu.ignore_captures().unwrap_or_else(fail);
        let (mut last_work, mut last_review) = (Instant::now(), Instant::now());
        loop {
            let is_review = last_review.elapsed() >= TICK;
            if is_review {
                last_review = Instant::now();
            }
            if let (Err(halted), false) = (group.check(), self.is_releasing) {
                self.prepare_release(&group.error(halted));
            }
            let has_moved = self.look(is_review).map_err(fail) == Ok(true);
            let mut state = lock(&shared.0);
            if state.is_dismissed {
                return;
            }
            if has_moved | std::mem::take(&mut state.has_new_work) {
                last_work = Instant::now();
                continue;
            }
            let is_polling = |track: &StreamProgress| {
                track.has_operation() || (group.check().is_err() && !track.stops.is_empty())
            };
            let pause = if state.tracks.iter().any(is_polling) {
                POLL.min(last_work.elapsed() / 8)
            } else {
                TICK
            };
            drop(shared.1.wait_timeout(state, pause));
        }
    }

    /// Ends the process if a call on a borrowed stream is unfinished. Otherwise it waits for the peers
    /// to have made the same check, since a released stream sends them signals without their data.
    fn prepare_release(&mut self, error: &Error) {
        // If the device cannot be read, everything counts as unfinished.
        let _ = self.stopped().and(self.awaited_in_flag_waits());
        let (group, state) = (&self.host_copier.group, lock(&self.shared.0));
        let stops = state.tracks.iter().flat_map(|track| &track.stops).map(|stop| stop.is_borrowed);
        let waits = state.flag_waits.iter().filter(|flag_wait| !flag_wait.ranks.is_empty());
        if stops
            .chain(waits.map(|flag_wait| flag_wait.is_borrowed))
            .any(|is_borrowed| group.stops_stream(is_borrowed))
        {
            group.log_fatal(error, "this process is ending");
            exit_now(1);
        }
        drop(state);
        let started = Instant::now();
        while !group.acknowledge_failure() && started.elapsed() < ACKNOWLEDGEMENT {
            std::thread::sleep(POLL);
        }
        self.is_releasing = true;
    }

    /// Attends to every stream that has stopped, and says whether one could go on.
    fn look(&mut self, is_review: bool) -> Result<bool> {
        let mut has_moved = false;
        for (index, stop) in self.stopped()? {
            let has_failed = self.is_releasing;
            let is_over = match &stop.reason {
                Reason::ProxyOperation(operation) => has_failed || operation(&self.host_copier)?,
                &Reason::Word(word, until) if has_failed => {
                    has_moved |=
                        !until.holds(self.host_copier.read(DevicePointer::own(word), 1)?[0]);
                    self.host_copier
                        .write(DevicePointer::own(word), &[until.witness()])
                        .map(|()| true)?
                }
                &Reason::Word(word, until) => {
                    !is_review
                        || until.holds(self.host_copier.read(DevicePointer::own(word), 1)?[0])
                }
            };
            if is_over && matches!(stop.reason, Reason::ProxyOperation(_)) {
                self.host_copier
                    .write(DevicePointer::own(Words::of(self.words, index).gate), &[stop.ticket])?;
                lock(&self.shared.0).tracks[index].stops.pop_front();
                has_moved = true;
            } else if is_review && !is_over {
                self.stall_detectors
                    .resize_with(self.stall_detectors.len().max(index + 1), Default::default);
                review(
                    &self.host_copier,
                    &mut self.stall_detectors[index],
                    stop.ticket,
                    (stop.site, stop.query),
                    &[None],
                );
            }
        }
        if is_review {
            self.review_flag_waits()?;
        }
        Ok(has_moved)
    }

    fn stopped(&self) -> Result<Vec<(usize, Stop)>> {
        let busy = lock(&self.shared.0).tracks.iter().rposition(|track| !track.is_idle());
        let stride = Words::BYTES / size_of::<u64>();
        let words = self.host_copier.read::<u64>(
            DevicePointer::own(self.words),
            busy.map_or(0, |last| last + 1) * stride,
        )?;
        let mut state = lock(&self.shared.0);
        let tracks = state.tracks.iter_mut().zip(words.into_iter().step_by(stride)).enumerate();
        Ok(tracks
            .filter_map(|(index, (track, reached))| Some((index, track.locate(reached)?)))
            .collect())
    }

    fn review_flag_waits(&mut self) -> Result<()> {
        let Some(last) = lock(&self.shared.0).flag_waits.back().map(|flag_wait| flag_wait.progress)
        else {
            return Ok(());
        };
        if self.is_releasing {
            // A live peer's stream may yet write a lower value, so this is done at every tick.
            let beyond = [last.wrapping_add(1 << 62); staging::FLAGS / size_of::<u64>()];
            return self.host_copier.write(DevicePointer::own(self.flags), &beyond);
        }
        if let Some((oldest, awaited)) = self.awaited_in_flag_waits()? {
            review(
                &self.host_copier,
                &mut self.flag_wait,
                oldest.progress,
                (oldest.site, None),
                &awaited,
            );
        }
        Ok(())
    }

    /// Forgets the meetings that are over. If the stream is at the next, returns it and its late ranks.
    fn awaited_in_flag_waits(&self) -> Result<Option<(FlagWait, Vec<Option<usize>>)>> {
        let (state, group) = (&self.shared.0, &self.host_copier.group);
        let lines = self
            .host_copier
            .read::<[u64; LINE / size_of::<u64>()]>(DevicePointer::own(self.flags), MAX_RANKS)?;
        let is_at = |rank: usize, progress| Until::Reaches(progress).holds(lines[rank][0]);
        let awaited = |flag_wait: &FlagWait| {
            let is_late = |&rank: &usize| rank != group.rank() && !is_at(rank, flag_wait.progress);
            Vec::from_iter(flag_wait.ranks.clone().filter(is_late).map(Some))
        };
        let mut state = lock(state);
        let is_reached = |flag_wait: &FlagWait| is_at(group.rank(), flag_wait.after);
        while state
            .flag_waits
            .pop_front_if(|oldest| is_reached(oldest) && awaited(oldest).is_empty())
            .is_some()
        {}
        Ok(state
            .flag_waits
            .front()
            .filter(|oldest| is_reached(oldest))
            .map(|oldest| (oldest.clone(), awaited(oldest))))
    }
}

/// Notes that a stream is at the wait called `id`, and fails the team if that cannot or must not go on.
fn review(
    host_copier: &HostCopier,
    watched: &mut (u64, StallDetector),
    id: u64,
    (site, query): Caller,
    awaited: &[Option<usize>],
) {
    if watched.0 != id {
        *watched = (id, StallDetector::default());
    }
    let (group, after) = (&host_copier.group, host_copier.group.timeout());
    if !awaited.is_empty() && watched.1.review(group, site, awaited) >= after {
        let awaited = awaited.iter().flatten().copied().collect();
        let unmet = query.and_then(|query| host_copier.unmet(&query).ok()?);
        group.fail(site, group.timed_out(site, awaited, unmet));
    }
}
