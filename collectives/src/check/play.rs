//! Plays traces against shadow memory, with a vector clock for each rank.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use symcoll_core::CallKind;
use symcoll_core::executor::{
    Area, Combine, Extents, MESSAGES_AHEAD, POSTED, Place, Put, QUEUE_DEPTH, SCRATCH, SLOTS, Stage,
    chunk_capacity, slot_home,
};
use symcoll_core::reference::Order;
use symcoll_core::topology::Topology;

use super::record::{Event, Trace};
use super::shadow_memory::{Epoch, ShadowMemory};
use super::value::{Runs, Value, combine, finish, widen};
use super::{Scenario, Violation};
use crate::hierarchical::{Convert, Slice};

/// What the busiest rank, or host, does in a sequence of calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Copies, reductions and waits within a host.
    pub steps: usize,
    /// Signals within a host.
    pub signals: usize,
    /// The longest chain of messages between hosts, where a rank sends one at a time.
    pub rounds: usize,
    /// Bytes that come to a rank from its peers. With several hosts, those that one sends or
    /// receives.
    pub bytes: usize,
}

/// Where the inboxes of a host's ranks are.
#[derive(Clone, Copy, PartialEq)]
pub enum Inboxes {
    Sender,
    /// As on the CPU, which also acts on `swap_slots`.
    SenderWithSwaps,
    Receiver,
}

/// By local rank, the latest of its times that is known to be in the past. A last entry counts
/// rounds.
type Clock = Rc<[u32]>;

/// A rank, and one of its buffers: an area, whose inbox it is, and the entry of the call queue.
type Buffer = (usize, Area, usize, usize);

/// The contents, the length and the round of a message between hosts.
type Message = (Runs, usize, u32);

type Checked<T = ()> = Result<T, Violation>;

#[derive(Default)]
struct Rank {
    next: usize,
    /// Collectives entered so far.
    calls: usize,
    extents: Extents,
    /// The input and output of the call on the host that it is in, if it is in one.
    local: Option<[Slice; 2]>,
    has_swapped: bool,
    /// The sender and the length of the message in its inbox.
    message: Option<(usize, usize)>,
    clock: Vec<u32>,
    /// Its own times up to this one precede whatever it does next.
    ordered: u32,
    /// The `wait_until_any` whose bodies are running, and the signal that the current body follows.
    any: Option<(Range<usize>, Stage)>,
    after: Option<Clock>,
    /// By call on the host.
    signals: Vec<Vec<(Stage, Clock)>>,
    cost: Cost,
}

struct Model<'a> {
    hosts: &'a Topology,
    calls: &'a [Scenario],
    inboxes: Inboxes,
    ranks: Vec<Rank>,
    memory: HashMap<Buffer, ShadowMemory>,
    /// The join of the signals that a wait pairs with, by host, call, stage and ranks.
    joins: HashMap<(usize, usize, Stage, Range<usize>), Clock>,
    /// By sender and receiver.
    channels: HashMap<(usize, usize), VecDeque<Message>>,
    /// By host: bytes sent, and received.
    traffic: Vec<[usize; 2]>,
}

pub fn play(
    hosts: &Topology,
    calls: &[Scenario],
    traces: &[Trace],
    inboxes: Inboxes,
) -> Checked<Cost> {
    let rank =
        |me| Rank { clock: vec![0; hosts.members(hosts.host(me)).len() + 1], ..Rank::default() };
    let (ranks, traffic) = ((0..hosts.size()).map(rank).collect(), vec![[0; 2]; hosts.count()]);
    let (memory, joins, channels) = Default::default();
    let mut model = Model { hosts, calls, inboxes, ranks, memory, joins, channels, traffic };
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (me, trace) in traces.iter().enumerate() {
            while let Some(event) = trace.get(model.ranks[me].next)
                && model.step(me, event)?
            {
                model.ranks[me].next += 1;
                has_moved = true;
            }
        }
    }
    for (me, rank) in model.ranks.iter().enumerate() {
        if let Some(event) = traces[me].get(rank.next) {
            return Err(Violation::Deadlock(model.describe(me, format!("is stuck at {event:?}"))));
        }
    }
    if let Some(&(from, to)) = model.channels.keys().next() {
        return Err(Violation::Wrong(
            model.describe(to, format!("ignores a message from rank {from}")),
        ));
    }
    let most = |of: fn(&Rank) -> usize| model.ranks.iter().map(of).max().unwrap_or(0);
    let traffic = model.traffic.iter().flatten().copied().max().filter(|_| hosts.count() > 1);
    Ok(Cost {
        steps: most(|rank| rank.cost.steps),
        signals: most(|rank| rank.cost.signals),
        rounds: most(|rank| rank.clock[rank.clock.len() - 1] as usize),
        bytes: traffic.unwrap_or(most(|rank| rank.cost.bytes)),
    })
}

impl<'a> Model<'a> {
    /// Takes one step, unless it has to wait.
    fn step(&mut self, me: usize, event: &Event) -> Checked<bool> {
        let after = if let Event::ReduceCopy { after, .. } = *event { after } else { None };
        if let Some((ranks, stage)) = self.ranks[me].any.take_if(|_| after.is_none()) {
            self.wait(me, 0, ranks, stage);
        }
        // The bodies of one `wait_until_any` are not ordered among themselves.
        let body = after.zip(self.ranks[me].any.as_ref());
        let after =
            body.and_then(|(peer, (_, stage))| self.signal(me, peer.into(), 0, *stage)).cloned();
        let (own, rank) = (self.hosts.local_rank(me), &mut self.ranks[me]);
        rank.clock[own] += 1;
        (rank.ordered, rank.after) =
            (if after.is_none() { rank.clock[own] } else { rank.ordered }, after);
        match *event {
            Event::Enter(ref extents) => {
                (rank.calls, rank.extents) = (rank.calls + 1, Extents::clone(extents));
                let input = vec![(0, Some(Value::input(rank.calls, me, 0)))];
                self.clobber(me)?;
                self.write(me, ((me, Area::Input, 0, 0), extents.input.clone()), &input)?;
            }
            Event::Return => self.verify(me).and_then(|()| self.clobber(me))?,
            Event::Begin(ref buffers) => {
                rank.local = Some(**buffers);
                rank.signals.push(Vec::new());
                rank.message = None;
            }
            Event::End => {
                rank.local = None;
                if rank.signals.last().is_none_or(Vec::is_empty) {
                    return Err(Violation::Deadlock(
                        self.describe(me, "posts no signature".into()),
                    ));
                }
            }
            Event::ReduceCopy { how, ref places, sources, bytes, .. } => {
                self.reduce_copy(me, how, places.split_at(sources.into()), bytes)?;
            }
            Event::Convert(how, ref slices) => {
                let ([source, target], width) = (**slices, self.width(me));
                let runs = self.load(me, source.at(me), source.bytes)?;
                let (runs, bytes) = match how {
                    Convert::Widen => (widen(runs, width), source.bytes * width.0),
                    Convert::Finish(inputs) => (finish(&runs, width, inputs), target.bytes),
                };
                self.store(me, me, target.at(me), bytes, &runs)?;
            }
            Event::Put(ref put) => self.put(me, put)?,
            Event::Signal(stage) => {
                let clock = rank.clock[..].into();
                rank.signals
                    .last_mut()
                    .into_iter()
                    .zip([clock])
                    .for_each(|(signals, clock)| signals.push((stage, clock)));
                rank.cost.signals += 1;
            }
            Event::Wait { ref ranks, stage, back } => {
                return Ok(self.wait(me, back, ranks.clone(), stage));
            }
            Event::WaitAny { ref ranks, stage } => {
                let have_signalled = self.have_signalled(me, 0, ranks, stage);
                self.ranks[me].any = have_signalled.then(|| (ranks.clone(), stage));
                return Ok(have_signalled);
            }
            Event::ReadPosts => {
                let is_seen = |peer| {
                    self.signal(me, peer, 0, POSTED)
                        .is_some_and(|post| post[peer] <= self.ranks[me].clock[peer])
                };
                if !(0..self.node_peers(me).len()).all(is_seen) {
                    return Err(Violation::Race(self.describe(me, "reads a post too soon".into())));
                }
            }
            Event::SwapSlots => rank.has_swapped ^= self.inboxes == Inboxes::SenderWithSwaps,
            Event::Send(to, ref puts) => return self.send(me, to, puts),
            Event::Receive(from) => return self.receive(me, from),
        }
        Ok(true)
    }

    fn scenario(&self, me: usize) -> &'a Scenario {
        &self.calls[self.ranks[me].calls - 1]
    }

    /// How many bytes of accumulator each byte of input becomes, and whether it is scaled.
    fn width(&self, me: usize) -> (usize, bool) {
        let &Scenario { op, dtype, .. } = self.scenario(me);
        (op.accumulator(dtype).1, op.factor() != 1.0)
    }

    fn node_peers(&self, me: usize) -> &'a [usize] {
        self.hosts.members(self.hosts.host(me))
    }

    fn describe(&self, me: usize, what: String) -> String {
        format!("rank {me}, in call {} ({:?}), {what}", self.ranks[me].calls, self.scenario(me))
    }

    /// The first signal that takes `peer` to `stage` or beyond, in the call `back` before that of
    /// `me`.
    fn signal(&self, me: usize, peer: usize, back: usize, stage: Stage) -> Option<&Clock> {
        let call = self.ranks[me].signals.len() - 1 - back;
        let signals = self.ranks[self.node_peers(me)[peer]].signals.get(call)?;
        signals.iter().find(|signal| signal.0 >= stage).map(|signal| &signal.1)
    }

    fn have_signalled(&self, me: usize, back: usize, ranks: &Range<usize>, stage: Stage) -> bool {
        let own = self.hosts.local_rank(me);
        ranks.clone().rev().all(|peer| peer == own || self.signal(me, peer, back, stage).is_some())
    }

    fn wait(&mut self, me: usize, back: usize, ranks: Range<usize>, stage: Stage) -> bool {
        if !self.have_signalled(me, back, &ranks, stage) {
            return false;
        }
        // Ranks that wait alike share one join. A rank's own signal in it tells that rank nothing
        // new.
        let own = self.hosts.local_rank(me);
        let is_shared = !ranks.contains(&own) || self.signal(me, own, back, stage).is_some();
        let key = (self.hosts.host(me), self.ranks[me].signals.len() - back, stage, ranks.clone());
        let joined = self.joins.get(&key).filter(|_| is_shared).cloned().unwrap_or_else(|| {
            let mut joined = vec![0; self.ranks[me].clock.len()];
            let signals = ranks.filter_map(|peer| self.signal(me, peer, back, stage));
            signals.for_each(|clock| join(&mut joined, clock));
            joined.into()
        });
        join(&mut self.ranks[me].clock, &joined);
        self.ranks[me].cost.steps += 1;
        self.joins.extend(is_shared.then_some((key, joined)));
        true
    }

    /// Between calls the caller may write anything to its buffers, so no peer may be using them.
    fn clobber(&mut self, me: usize) -> Checked {
        let mut areas = [Area::Input, Area::Output].into_iter();
        areas.try_for_each(|area| {
            self.write(me, ((me, area, 0, 0), 0..usize::MAX / 2), &vec![(0, None)])
        })
    }

    fn verify(&mut self, me: usize) -> Checked {
        let (scenario, call, width) = (self.scenario(me), self.ranks[me].calls, self.width(me));
        for expected in scenario.expected(me, self.hosts.size()) {
            let input = |rank| vec![(0, Some(Value::input(call, rank, expected.offset)))];
            let reduced = |order: Order| {
                let total = order.fold(&|rank| widen(input(rank), width), &|a, b| combine(&a, &b));
                finish(&total, width, expected.ranks.len())
            };
            let right = match scenario.kind {
                CallKind::Scan => reduced(Order::up_to(self.hosts, me)),
                kind if kind.reduces() => reduced(Order::of_all(self.hosts)),
                _ => input(expected.ranks.start),
            };
            let output = expected.output;
            if !output.is_empty()
                && self.load(me, Area::Output.at(me, output.start), output.len())? != right
            {
                return Err(Violation::Wrong(
                    self.describe(me, format!("has wrong values at {output:?}")),
                ));
            }
        }
        Ok(())
    }

    fn reduce_copy(
        &mut self,
        me: usize,
        how: Combine,
        (sources, targets): (&[Place], &[Place]),
        bytes: usize,
    ) -> Checked {
        // With several hosts, reductions work on accumulators, and conversions are steps of their
        // own.
        let is_whole = self.hosts.count() == 1 && how != Combine::Copy;
        let (width, mut total) = (if is_whole { self.width(me) } else { (1, false) }, Runs::new());
        let locate = |&place| self.locate(me, me, place, bytes);
        let first = locate(&sources[0])?;
        // Only a rank's own places can be the same memory under two names.
        let own = if self.ranks[me].local.is_some() { self.hosts.local_rank(me) } else { me };
        for target in targets.iter().filter(|target| target.rank == own) {
            for source in sources.iter().filter(|source| source.rank == own) {
                let ((buffer, read), (same, written)) = (locate(source)?, locate(target)?);
                if buffer == same && (1..bytes).contains(&read.start.abs_diff(written.start)) {
                    return Err(Violation::Wrong(
                        self.describe(me, format!("overlaps {source:?} and {target:?}")),
                    ));
                }
            }
        }
        for (index, &source) in sources.iter().enumerate() {
            let input = widen(self.load(me, source, bytes)?, width);
            total = if index == 0 { input } else { combine(&total, &input) };
            let due = match how {
                Combine::Prefix => &targets[index..=index],
                _ if index + 1 == sources.len() => targets,
                _ => continue,
            };
            let result = if is_whole { finish(&total, width, index + 1) } else { total.clone() };
            for &target in due {
                // An executor skips a copy onto itself.
                if how != Combine::Copy || self.locate(me, me, target, bytes)? != first {
                    self.store(me, me, target, bytes, &result)?;
                }
            }
        }
        self.ranks[me].cost.steps += 1;
        Ok(())
    }

    fn put(&mut self, me: usize, &Put { source, target, bytes, ref ranks }: &Put) -> Checked {
        if self.inboxes != Inboxes::Receiver {
            let mut copy = || self.reduce_copy(me, Combine::Copy, (&[source], &[target]), bytes);
            return if source == target { Ok(()) } else { copy() };
        }
        let runs = self.load(me, source, bytes)?;
        let mut receivers = self.node_peers(me)[ranks.clone()].iter().filter(|&&rank| rank != me);
        receivers.try_for_each(|&receiver| self.store(me, receiver, target, bytes, &runs))
    }

    fn send(&mut self, me: usize, to: usize, puts: &[Put]) -> Checked<bool> {
        if self.channels.get(&(me, to)).is_some_and(|queue| queue.len() == MESSAGES_AHEAD) {
            return Ok(false);
        }
        let (bytes, hosts) =
            (puts.iter().map(|put| put.bytes).sum(), [me, to].map(|rank| self.hosts.host(rank)));
        if bytes > self.scenario(me).sizes.message || hosts[0] == hosts[1] {
            return Err(Violation::Wrong(
                self.describe(me, format!("sends {bytes} bytes to rank {to}")),
            ));
        }
        let mut runs = Runs::new();
        for put in puts {
            let read = self.load(me, put.source, put.bytes)?;
            runs.extend(read.into_iter().map(|(at, value)| (put.target.offset + at, value)));
        }
        self.traffic[hosts[0]][0] += bytes;
        self.traffic[hosts[1]][1] += bytes;
        let round = self.round(me);
        *round += 1;
        let message = (runs, bytes, *round);
        self.channels.entry((me, to)).or_default().push_back(message);
        Ok(true)
    }

    fn receive(&mut self, me: usize, from: usize) -> Checked<bool> {
        let Some(mut queue) = self.channels.remove(&(from, me)) else { return Ok(false) };
        let (runs, bytes, round) = queue.pop_front().unwrap_or_default();
        self.channels.extend((!queue.is_empty()).then_some(((from, me), queue)));
        *self.round(me) = round.max(*self.round(me));
        self.ranks[me].message = Some((from, bytes));
        self.write(me, ((me, Area::Message, 0, 0), 0..bytes), &runs).map(|()| true)
    }

    fn round(&mut self, me: usize) -> &mut u32 {
        let last = self.ranks[me].clock.len() - 1;
        &mut self.ranks[me].clock[last]
    }

    /// The bytes at `place` in a step of `me`. If it is in an inbox, that is the one of `receiver`.
    fn locate(
        &self,
        me: usize,
        receiver: usize,
        place: Place,
        bytes: usize,
    ) -> Checked<(Buffer, Range<usize>)> {
        let (rank, peers) = (&self.ranks[me], self.node_peers(me));
        let within = |extent: Range<usize>, offset: usize| {
            let overrun = || Violation::Wrong(self.describe(me, format!("overruns {place:?}")));
            let start = extent.start + offset;
            (start + bytes <= extent.end).then_some(start..start + bytes).ok_or_else(overrun)
        };
        if let Area::Eager | Area::Slots = place.area {
            let (chunks, entry, home) = match place.area {
                Area::Eager => (1, rank.signals.len() % QUEUE_DEPTH, place.rank),
                _ => (SLOTS, 0, slot_home(place.rank, peers.len(), rank.has_swapped)),
            };
            let owner = if self.inboxes == Inboxes::Receiver { receiver } else { peers[home] };
            let range = within(0..chunks * chunk_capacity(peers.len()), place.offset)?;
            return Ok(((owner, place.area, home, entry), range));
        }
        let owner = if rank.local.is_some() { peers[place.rank] } else { me };
        let (area, offset) = match (rank.local, self.ranks[owner].local) {
            (None, _) => (place.area, place.offset),
            (_, Some(buffers)) if self.ranks[owner].signals.len() == rank.signals.len() => {
                let Slice { area, start, bytes } = buffers[place.area as usize];
                (area, within(start..start + bytes, place.offset)?.start)
            }
            _ => {
                return Err(Violation::Race(
                    self.describe(me, format!("uses {place:?} outside its owner's call")),
                ));
            }
        };
        let Extents { input, output } = self.ranks[owner].extents.clone();
        let (area, extent) = match area {
            Area::Input => (area, input),
            Area::Output => (if self.scenario(me).in_place { Area::Input } else { area }, output),
            Area::Message => {
                (area, 0..rank.message.filter(|it| it.0 == place.rank).map_or(0, |it| it.1))
            }
            _ => (area, 0..SCRATCH),
        };
        Ok(((owner, area, 0, 0), within(extent, offset)?))
    }

    fn load(&mut self, me: usize, place: Place, bytes: usize) -> Checked<Runs> {
        let (buffer, range) = self.locate(me, me, place, bytes)?;
        let is_foreign = self.ranks[me].local.is_some() && place.rank != self.hosts.local_rank(me);
        self.ranks[me].cost.bytes += if is_foreign { bytes } else { 0 };
        self.access(me, (buffer, range.clone()), |memory, now, precedes| {
            memory.read(range, now, precedes)
        })
    }

    fn store(
        &mut self,
        me: usize,
        receiver: usize,
        place: Place,
        bytes: usize,
        runs: &Runs,
    ) -> Checked {
        let location = self.locate(me, receiver, place, bytes)?;
        if place.area == Area::Input {
            return Err(Violation::Wrong(self.describe(me, "writes an input".into())));
        }
        if self.ranks[me].local.is_some() && place.rank != self.hosts.local_rank(me) {
            let owner = self.node_peers(me)[place.rank];
            self.ranks[owner].cost.bytes += bytes;
        }
        self.write(me, location, runs)
    }

    fn write(
        &mut self,
        me: usize,
        (buffer, range): (Buffer, Range<usize>),
        runs: &Runs,
    ) -> Checked {
        self.access(me, (buffer, range.clone()), |memory, now, precedes| {
            memory.write(range, runs, now, precedes)
        })
    }

    fn access<R: Default>(
        &mut self,
        me: usize,
        (buffer, range): (Buffer, Range<usize>),
        access: impl FnOnce(&mut ShadowMemory, Epoch, &dyn Fn(Epoch) -> bool) -> Result<R, Epoch>,
    ) -> Checked<R> {
        if range.is_empty() {
            return Ok(R::default());
        }
        let (rank, own) = (&self.ranks[me], self.hosts.local_rank(me));
        let now = Epoch { rank: own as u32, time: rank.clock[own] };
        let precedes = |earlier: Epoch| match earlier.rank as usize {
            other if other == own => earlier.time <= rank.ordered || earlier == now,
            other => {
                earlier.time
                    <= rank.clock[other].max(rank.after.as_ref().map_or(0, |peer| peer[other]))
            }
        };
        access(self.memory.entry(buffer).or_default(), now, &precedes).map_err(|earlier| {
            let (other, (owner, area, ..)) = (self.node_peers(me)[earlier.rank as usize], buffer);
            let what =
                format!("uses {range:?} of rank {owner}'s {area:?}, unordered with rank {other}");
            Violation::Race(self.describe(me, what))
        })
    }
}

fn join(clock: &mut [u32], other: &[u32]) {
    clock.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}
