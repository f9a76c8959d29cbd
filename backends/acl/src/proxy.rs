//! The host thread. It runs the errands at which streams stop, and watches every wait, since a
//! value wait has no timeout. Once the team has failed, it releases them all, or ends the process if
//! one is on a borrowed stream, whose later work would consume garbage.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use symcoll_core::steps::LINE;
use symcoll_core::{Cause, Error, Result, lock, spawn_quietly};
use symcoll_cpu::host::exit::exit_now;
use symcoll_cpu::{Group, Site, Vigil};
use symcoll_device::calls::Query;
use symcoll_device::{Allocation, Device, Inside, MAX_RANKS, Stream};

use crate::hands::Hands;
use crate::queue::{Queue, Spot, Until};
use crate::track::{Errand, Reason, Stop, Track, Words};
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
type Caller = (Site, Option<Query>);

/// A collective's wait for its peers' flags.
#[derive(Clone)]
pub(crate) struct Meeting {
    pub site: Site,
    pub ranks: Range<usize>,
    pub progress: u64,
    /// What this rank's own flag holds once its stream has come this far.
    pub after: u64,
    pub is_borrowed: bool,
}

#[derive(Default)]
struct Books {
    tracks: Vec<Track>,
    meetings: VecDeque<Meeting>,
    has_news: bool,
    is_dismissed: bool,
}

pub(crate) struct Proxy {
    group: Arc<Group>,
    shared: Arc<(Mutex<Books>, Condvar)>,
    thread: Option<JoinHandle<()>>,
    words: Allocation,
}

impl Proxy {
    /// `flags` is the address of this rank's own.
    pub fn start(npu: &'static Npu, hands: Hands, flags: u64, stream: &Stream) -> Result<Self> {
        let (words, shared) = (npu.allocate(MAX_TRACKS * Words::BYTES)?, Arc::default());
        stream.zero(words.address(), MAX_TRACKS * Words::BYTES)?;
        let ((vigils, meeting), group) = (Default::default(), Arc::clone(&hands.group));
        let worker = Worker {
            is_releasing: false,
            shared: Arc::clone(&shared),
            hands,
            words: words.address(),
            flags,
            vigils,
            meeting,
        };
        let thread = spawn_quietly("proxy", move || worker.run(npu))?;
        Ok(Self { group, shared, thread: Some(thread), words })
    }

    pub fn expect(&self, meeting: Meeting) -> Result<()> {
        self.books_if_healthy().map(|mut books| books.meetings.push_back(meeting))
    }

    /// After a failure the host thread looks once at what is pending, so nothing may be added then.
    fn books_if_healthy(&self) -> Result<MutexGuard<'_, Books>> {
        let books = lock(&self.shared.0);
        self.group.check().map(|()| books).map_err(|halted| self.group.error(halted))
    }

    /// Holds the stream until the host has done `errand`.
    pub fn errand(&self, queue: &Queue, caller: Caller, errand: Errand) -> Result<()> {
        self.on_track(queue, |mark, words| {
            let ticket = mark(Some((caller, Reason::Errand(errand))))?;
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
        let ((books, news), stream) = (&*self.shared, queue.stream.addr());
        let (index, turn) = lock(books).assign(stream)?;
        let (_turn, words) = (lock(&turn), Words::of(self.words.address(), index));
        let mark = |stop: Option<(Caller, Reason)>| {
            let mut books = if stop.is_some() { self.books_if_healthy()? } else { lock(books) };
            if let Some((_, Reason::Errand(_))) = stop {
                books.has_news = true;
                news.notify_one();
            }
            let track = &mut books.tracks[index];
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
            drop(books);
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

impl Books {
    fn assign(&mut self, stream: usize) -> Result<(usize, Arc<Mutex<()>>)> {
        let tracks = &mut self.tracks;
        let own = tracks.iter().position(|track| track.stream == stream);
        let index = own.or_else(|| tracks.iter().position(Track::is_idle)).unwrap_or(tracks.len());
        if index == MAX_TRACKS {
            return Err(Error::Exhausted(format!(
                "{MAX_TRACKS} streams have this team's work, which is the limit"
            )));
        }
        tracks.resize_with(tracks.len().max(index + 1), Track::default);
        tracks[index].stream = stream;
        Ok((index, Arc::clone(&tracks[index].turn)))
    }
}

struct Worker {
    shared: Arc<(Mutex<Books>, Condvar)>,
    hands: Hands,
    words: u64,
    flags: u64,
    /// By track: the ticket at which it was last found waiting.
    vigils: Vec<(u64, Vigil)>,
    /// Likewise for the oldest meeting, by its progress.
    meeting: (u64, Vigil),
    /// Whether the team has failed, and its streams may go on.
    is_releasing: bool,
}

impl Worker {
    fn run(mut self, npu: &Npu) {
        let (shared, group) = (Arc::clone(&self.shared), Arc::clone(&self.hands.group));
        let fail = |error: Error| {
            let cause = Cause::Aborted { rank: group.rank(), reason: error.to_string() };
            group.fail("a call on the device".into(), cause);
        };
        npu.ignore_captures().unwrap_or_else(fail);
        let (mut last_news, mut last_review) = (Instant::now(), Instant::now());
        loop {
            let is_review = last_review.elapsed() >= TICK;
            if is_review {
                last_review = Instant::now();
            }
            if let (Err(halted), false) = (group.check(), self.is_releasing) {
                self.prepare_release(&group.error(halted));
            }
            let has_moved = self.look(is_review).map_err(fail) == Ok(true);
            let mut books = lock(&shared.0);
            if books.is_dismissed {
                return;
            }
            if has_moved | std::mem::take(&mut books.has_news) {
                last_news = Instant::now();
                continue;
            }
            let is_polling = |track: &Track| {
                track.has_errand() || (group.check().is_err() && !track.stops.is_empty())
            };
            let pause = if books.tracks.iter().any(is_polling) {
                POLL.min(last_news.elapsed() / 8)
            } else {
                TICK
            };
            drop(shared.1.wait_timeout(books, pause));
        }
    }

    /// Ends the process if a call on a borrowed stream is unfinished. Otherwise it waits for the peers
    /// to have made the same check, since a released stream sends them signals without their data.
    fn prepare_release(&mut self, error: &Error) {
        // If the device cannot be read, everything counts as unfinished.
        let _ = self.stopped().and(self.awaited_in_meetings());
        let (group, books) = (&self.hands.group, lock(&self.shared.0));
        let stops = books.tracks.iter().flat_map(|track| &track.stops).map(|stop| stop.is_borrowed);
        let waits = books.meetings.iter().filter(|meeting| !meeting.ranks.is_empty());
        if stops
            .chain(waits.map(|meeting| meeting.is_borrowed))
            .any(|is_borrowed| group.stops_stream(is_borrowed))
        {
            group.log_fatal(error, "this process is ending");
            exit_now(1);
        }
        drop(books);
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
                Reason::Errand(errand) => has_failed || errand(&self.hands)?,
                &Reason::Word(word, until) if has_failed => {
                    has_moved |= !until.holds(self.hands.read(Spot::own(word), 1)?[0]);
                    self.hands.write(Spot::own(word), &[until.witness()]).map(|()| true)?
                }
                &Reason::Word(word, until) => {
                    !is_review || until.holds(self.hands.read(Spot::own(word), 1)?[0])
                }
            };
            if is_over && matches!(stop.reason, Reason::Errand(_)) {
                self.hands.write(Spot::own(Words::of(self.words, index).gate), &[stop.ticket])?;
                lock(&self.shared.0).tracks[index].stops.pop_front();
                has_moved = true;
            } else if is_review && !is_over {
                self.vigils.resize_with(self.vigils.len().max(index + 1), Default::default);
                review(
                    &self.hands,
                    &mut self.vigils[index],
                    stop.ticket,
                    (stop.site, stop.query),
                    &[None],
                );
            }
        }
        if is_review {
            self.review_meetings()?;
        }
        Ok(has_moved)
    }

    fn stopped(&self) -> Result<Vec<(usize, Stop)>> {
        let busy = lock(&self.shared.0).tracks.iter().rposition(|track| !track.is_idle());
        let stride = Words::BYTES / size_of::<u64>();
        let words = self
            .hands
            .read::<u64>(Spot::own(self.words), busy.map_or(0, |last| last + 1) * stride)?;
        let mut books = lock(&self.shared.0);
        let tracks = books.tracks.iter_mut().zip(words.into_iter().step_by(stride)).enumerate();
        Ok(tracks
            .filter_map(|(index, (track, reached))| Some((index, track.locate(reached)?)))
            .collect())
    }

    fn review_meetings(&mut self) -> Result<()> {
        let Some(last) = lock(&self.shared.0).meetings.back().map(|meeting| meeting.progress)
        else {
            return Ok(());
        };
        if self.is_releasing {
            // A live peer's stream may yet write a lower value, so this is done at every tick.
            let beyond = [last.wrapping_add(1 << 62); staging::FLAGS / size_of::<u64>()];
            return self.hands.write(Spot::own(self.flags), &beyond);
        }
        if let Some((oldest, awaited)) = self.awaited_in_meetings()? {
            review(&self.hands, &mut self.meeting, oldest.progress, (oldest.site, None), &awaited);
        }
        Ok(())
    }

    /// Forgets the meetings that are over. If the stream is at the next, returns it and its late ranks.
    fn awaited_in_meetings(&self) -> Result<Option<(Meeting, Vec<Option<usize>>)>> {
        let (books, group) = (&self.shared.0, &self.hands.group);
        let lines =
            self.hands.read::<[u64; LINE / size_of::<u64>()]>(Spot::own(self.flags), MAX_RANKS)?;
        let is_at = |rank: usize, progress| Until::Reaches(progress).holds(lines[rank][0]);
        let awaited = |meeting: &Meeting| {
            let is_late = |&rank: &usize| rank != group.rank() && !is_at(rank, meeting.progress);
            Vec::from_iter(meeting.ranks.clone().filter(is_late).map(Some))
        };
        let mut books = lock(books);
        let is_reached = |meeting: &Meeting| is_at(group.rank(), meeting.after);
        while books
            .meetings
            .pop_front_if(|oldest| is_reached(oldest) && awaited(oldest).is_empty())
            .is_some()
        {}
        Ok(books
            .meetings
            .front()
            .filter(|oldest| is_reached(oldest))
            .map(|oldest| (oldest.clone(), awaited(oldest))))
    }
}

/// Notes that a stream is at the wait called `id`, and fails the team if that cannot or must not go on.
fn review(
    hands: &Hands,
    watched: &mut (u64, Vigil),
    id: u64,
    (site, query): Caller,
    awaited: &[Option<usize>],
) {
    if watched.0 != id {
        *watched = (id, Vigil::default());
    }
    let (group, after) = (&hands.group, hands.group.timeout());
    if !awaited.is_empty() && watched.1.review(group, site, awaited) >= after {
        let awaited = awaited.iter().flatten().copied().collect();
        let unmet = query.and_then(|query| hands.unmet(&query).ok()?);
        group.fail(site, group.timed_out(site, awaited, unmet));
    }
}
