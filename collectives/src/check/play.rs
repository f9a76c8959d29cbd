//! Plays recorded steps against shadow memory, with a vector clock for each rank.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use symcoll_core::steps::{
    Area, Combine, Extents, POSTED, Place, RING_DEPTH, SLOTS, Stage, tile_capacity,
};

use super::record::{Event, Script};
use super::shadow::{Conflict, Moment, Shadow, Value};
use super::{Cost, Flaw, Scenario};

/// For each rank, the latest of its times that is known to be in the past.
type Clock = Rc<[u32]>;

/// A rank's memory: its input, its output, its slots, and a packet for each entry of its ring.
const INPUT: usize = 0;
const OUTPUT: usize = 1;
const STAGING: usize = 2;
const PACKETS: usize = 3;

struct Rank {
    next: usize,
    /// Calls entered so far.
    calls: usize,
    extents: Extents,
    in_place: bool,
    clock: Vec<u32>,
    /// Its own times up to this one precede whatever it does next.
    ordered: u32,
    /// The `each_arrival` whose bodies are running.
    arrivals: Option<(Range<usize>, Stage)>,
    /// By call, in order.
    signals: Vec<Vec<(Stage, Clock)>>,
    cost: Cost,
}

struct Player<'a> {
    calls: &'a [Scenario],
    ranks: Vec<Rank>,
    memory: Vec<Vec<Shadow>>,
    /// The join of the signals that a wait pairs with. All that wait alike share it.
    joins: HashMap<(usize, Stage, Range<usize>), Clock>,
}

pub fn play(calls: &[Scenario], scripts: &[Script]) -> Result<Cost, Flaw> {
    let size = scripts.len();
    let rank = |_| Rank {
        next: 0,
        calls: 0,
        extents: Extents::default(),
        in_place: false,
        clock: vec![0; size],
        ordered: 0,
        arrivals: None,
        signals: vec![Vec::new(); calls.len()],
        cost: Cost::default(),
    };
    let memory = vec![vec![Shadow::default(); PACKETS + RING_DEPTH]; size];
    let mut player =
        Player { calls, ranks: (0..size).map(rank).collect(), memory, joins: HashMap::new() };
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (me, script) in scripts.iter().enumerate() {
            while let Some(event) = script.events.get(player.ranks[me].next)
                && player.step(me, event, script)?
            {
                player.ranks[me].next += 1;
                has_moved = true;
            }
        }
    }
    for (me, rank) in player.ranks.iter().enumerate() {
        if let Some(event) = scripts[me].events.get(rank.next) {
            return Err(Flaw::Deadlock(format!("{} is stuck at {event:?}", player.describe(me))));
        }
    }
    let most =
        |of: fn(&Cost) -> usize| player.ranks.iter().map(|rank| of(&rank.cost)).max().unwrap_or(0);
    Ok(Cost {
        steps: most(|cost| cost.steps),
        signals: most(|cost| cost.signals),
        bytes: most(|cost| cost.bytes),
    })
}

impl Player<'_> {
    /// Takes one step, unless it has to wait.
    fn step(&mut self, me: usize, event: &Event, script: &Script) -> Result<bool, Flaw> {
        if !matches!(event, Event::Combine { after: Some(_), .. })
            && let Some((ranks, stage)) = self.ranks[me].arrivals.take()
        {
            self.wait(me, self.call(me), ranks, stage);
        }
        match *event {
            Event::Enter { ref extents, in_place } => self.enter(me, extents, in_place)?,
            Event::Combine { how, ref places, sources, after, bytes } => {
                let places = &script.places[places.start as usize..places.end as usize];
                self.combine(me, how, places.split_at(sources.into()), after, bytes)?;
            }
            Event::Signal(stage) => {
                let (call, rank) = (self.call(me), &mut self.ranks[me]);
                rank.clock[me] += 1;
                rank.signals[call].push((stage, rank.clock[..].into()));
                rank.cost.signals += 1;
            }
            Event::Wait { ref ranks, stage, back } => {
                if !self.wait(me, self.call(me) - back, ranks.clone(), stage) {
                    return Ok(false);
                }
            }
            Event::EachArrival { ref ranks, stage } => {
                if !self.have_signalled(me, self.call(me), ranks, stage) {
                    return Ok(false);
                }
                self.ranks[me].arrivals = Some((ranks.clone(), stage));
            }
            Event::ReadPosts(ref ranks) => {
                let is_known = |peer| {
                    let post = self.signal(peer, self.call(me), POSTED);
                    post.is_some_and(|clock| clock[peer] <= self.ranks[me].clock[peer])
                };
                if let Some(peer) = ranks.clone().find(|&peer| !is_known(peer)) {
                    return Err(Flaw::Race(format!(
                        "{} reads the post of rank {peer} too soon",
                        self.describe(me)
                    )));
                }
            }
            Event::Return => self.leave(me)?,
        }
        Ok(true)
    }

    fn call(&self, rank: usize) -> usize {
        self.ranks[rank].calls - 1
    }

    fn describe(&self, rank: usize) -> String {
        format!("rank {rank}, in call {} ({:?}),", self.call(rank), self.calls[self.call(rank)])
    }

    /// The clock of the first signal that takes `rank` to `stage` or beyond.
    fn signal(&self, rank: usize, call: usize, stage: Stage) -> Option<&Clock> {
        self.ranks[rank].signals[call]
            .iter()
            .find(|signal| signal.0 >= stage)
            .map(|signal| &signal.1)
    }

    fn have_signalled(&self, me: usize, call: usize, ranks: &Range<usize>, stage: Stage) -> bool {
        ranks.clone().rev().all(|peer| peer == me || self.signal(peer, call, stage).is_some())
    }

    fn wait(&mut self, me: usize, call: usize, ranks: Range<usize>, stage: Stage) -> bool {
        if !self.have_signalled(me, call, &ranks, stage) {
            return false;
        }
        // A rank's own signal tells it nothing new, so a join that has it serves the rank as well.
        let is_shared = !ranks.contains(&me) || self.signal(me, call, stage).is_some();
        let key = (call, stage, ranks.clone());
        let joined = self.joins.get(&key).filter(|_| is_shared).cloned().unwrap_or_else(|| {
            let mut joined = vec![0; self.ranks.len()];
            ranks
                .filter_map(|peer| self.signal(peer, call, stage))
                .for_each(|clock| join(&mut joined, clock));
            joined.into()
        });
        join(&mut self.ranks[me].clock, &joined);
        self.ranks[me].cost.steps += 1;
        self.joins.extend(is_shared.then_some((key, joined)));
        true
    }

    fn enter(&mut self, me: usize, extents: &Extents, in_place: bool) -> Result<(), Flaw> {
        let rank = &mut self.ranks[me];
        (rank.calls, rank.extents, rank.in_place) = (rank.calls + 1, extents.clone(), in_place);
        // The caller owns both buffers between calls, and may have written anything to them.
        let access = self.access(me, None);
        for buffer in [INPUT, OUTPUT] {
            access.write(self, (me, buffer, 0..usize::MAX / 2), None)?;
        }
        let own =
            Value { call: self.call(me) as u16, first: me as u16, last: me as u16, offset: 0 };
        access.write(self, (me, INPUT, extents.input.clone()), Some(own))
    }

    fn leave(&mut self, me: usize) -> Result<(), Flaw> {
        let (call, access) = (self.call(me), self.access(me, None));
        if self.signal(me, call, POSTED).is_none() {
            return Err(Flaw::Deadlock(format!("{} posts no signature", self.describe(me))));
        }
        let mut values = Vec::new();
        for expected in self.calls[call].expected(me, self.ranks.len()) {
            let place =
                self.locate(me, Area::Output.at(me, expected.output.start), expected.output.len())?;
            access.read(self, place, &mut values)?;
            let (first, last) = (expected.ranks.start as u16, expected.ranks.end as u16 - 1);
            let right = Value { call: call as u16, first, last, offset: expected.offset };
            if !expected.output.is_empty() && values != [(0, Some(right))] {
                let output = expected.output;
                return Err(Flaw::Wrong(format!(
                    "{} has {values:?} at {output:?}, not {right:?}",
                    self.describe(me)
                )));
            }
        }
        // The caller is free to overwrite its buffers, so no peer may still be using them.
        [INPUT, OUTPUT]
            .into_iter()
            .try_for_each(|buffer| access.write(self, (me, buffer, 0..usize::MAX / 2), None))
    }

    fn combine(
        &mut self,
        me: usize,
        how: Combine,
        (sources, targets): (&[Place], &[Place]),
        after: Option<u16>,
        bytes: usize,
    ) -> Result<(), Flaw> {
        let access = self.access(me, after);
        let first = self.locate(me, sources[0], bytes)?;
        let (mut total, mut next) = (Vec::new(), Vec::new());
        for (index, &source) in sources.iter().enumerate() {
            access.read(
                self,
                self.locate(me, source, bytes)?,
                if index == 0 { &mut total } else { &mut next },
            )?;
            self.ranks[me].cost.bytes += if source.rank == me { 0 } else { bytes };
            if index > 0 {
                extend(&mut total, &next);
            }
            let due = match how {
                Combine::Prefix => &targets[index..=index],
                _ if index + 1 == sources.len() => targets,
                _ => &[],
            };
            for &target in due {
                let (rank, buffer, range) = self.locate(me, target, bytes)?;
                if target.area == Area::Input {
                    return Err(Flaw::Wrong(format!("{} writes an input", self.describe(me))));
                }
                // A backend skips a copy onto itself.
                if how == Combine::Copy && (rank, buffer, &range) == (first.0, first.1, &first.2) {
                    continue;
                }
                self.ranks[rank].cost.bytes += if rank == me { 0 } else { bytes };
                let ends = total.iter().skip(1).map(|run| run.0).chain([bytes]);
                for (&(start, value), end) in total.iter().zip(ends) {
                    access.write(
                        self,
                        (rank, buffer, range.start + start..range.start + end),
                        value,
                    )?;
                }
            }
        }
        self.ranks[me].cost.steps += 1;
        Ok(())
    }

    fn locate(&self, me: usize, place: Place, bytes: usize) -> Result<Location, Flaw> {
        let (owner, tile) = (&self.ranks[place.rank], tile_capacity(self.ranks.len()));
        let (buffer, extent) = match place.area {
            Area::Input => (INPUT, owner.extents.input.clone()),
            Area::Output => {
                (if owner.in_place { INPUT } else { OUTPUT }, owner.extents.output.clone())
            }
            Area::Slots => (STAGING, 0..SLOTS * tile),
            Area::Packet => (PACKETS + self.call(me) % RING_DEPTH, 0..tile),
        };
        if buffer < STAGING && owner.calls != self.ranks[me].calls {
            return Err(Flaw::Race(format!(
                "{} uses {place:?} outside its owner's call",
                self.describe(me)
            )));
        }
        if place.offset + bytes > extent.len() {
            return Err(Flaw::Wrong(format!(
                "{} overruns {place:?} by {bytes} bytes",
                self.describe(me)
            )));
        }
        Ok((place.rank, buffer, extent.start + place.offset..extent.start + place.offset + bytes))
    }

    /// Starts a new moment of `me`. Bodies of one `each_arrival` are not ordered among themselves.
    fn access(&mut self, me: usize, after: Option<u16>) -> Access {
        let arrival = after.zip(self.ranks[me].arrivals.as_ref());
        let peer = arrival
            .and_then(|(peer, (_, stage))| self.signal(peer.into(), self.call(me), *stage))
            .cloned();
        let rank = &mut self.ranks[me];
        rank.clock[me] += 1;
        if peer.is_none() {
            rank.ordered = rank.clock[me];
        }
        Access { now: Moment { rank: me as u32, time: rank.clock[me] }, peer }
    }
}

/// A rank, one of its shadows, and bytes in that.
type Location = (usize, usize, Range<usize>);

/// The reads and writes of one step.
struct Access {
    now: Moment,
    /// The signal that an `each_arrival` body follows.
    peer: Option<Clock>,
}

impl Access {
    fn follows(&self, rank: &Rank, earlier: Moment) -> bool {
        let other = earlier.rank as usize;
        if earlier.rank == self.now.rank {
            return earlier.time <= rank.ordered || earlier == self.now;
        }
        earlier.time <= rank.clock[other]
            || self.peer.as_ref().is_some_and(|peer| earlier.time <= peer[other])
    }

    fn read(
        &self,
        player: &mut Player,
        at: Location,
        values: &mut Vec<(usize, Option<Value>)>,
    ) -> Result<(), Flaw> {
        let rank = &player.ranks[self.now.rank as usize];
        let outcome = player.memory[at.0][at.1].read(
            at.2.clone(),
            self.now,
            |earlier| self.follows(rank, earlier),
            values,
        );
        outcome.map_err(|conflict| self.race(player, "reads", at, conflict))
    }

    fn write(&self, player: &mut Player, at: Location, value: Option<Value>) -> Result<(), Flaw> {
        if at.2.is_empty() {
            return Ok(());
        }
        let rank = &player.ranks[self.now.rank as usize];
        let outcome = player.memory[at.0][at.1]
            .write(at.2.clone(), value, self.now, |earlier| self.follows(rank, earlier));
        outcome.map_err(|conflict| self.race(player, "writes", at, conflict))
    }

    fn race(
        &self,
        player: &Player,
        verb: &str,
        (owner, buffer, bytes): Location,
        other: Conflict,
    ) -> Flaw {
        let (who, other) = (player.describe(self.now.rank as usize), other.0.rank);
        let name = ["input", "output", "slots", "packet"][buffer.min(PACKETS)];
        Flaw::Race(format!(
            "{who} {verb} {bytes:?} of rank {owner}'s {name}, unordered with rank {other}"
        ))
    }
}

fn join(clock: &mut [u32], other: &[u32]) {
    clock.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}

/// Adds one more input to a reduction. Anything but the next rank's same bytes gives garbage.
fn extend(total: &mut Vec<(usize, Option<Value>)>, input: &[(usize, Option<Value>)]) {
    let sum = match (&total[..], input) {
        (&[(0, Some(sum))], &[(0, Some(next))])
            if next == Value { first: sum.last + 1, last: sum.last + 1, ..sum } =>
        {
            Some(Value { last: next.last, ..sum })
        }
        _ => None,
    };
    total.clear();
    total.push((0, sum));
}
