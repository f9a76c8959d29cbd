//! Every rank has an input of the same size, and they are reduced element by element.
//!
//! Each element is reduced by one pass over all inputs in rank order. No algorithm forms partial
//! sums, which is why they all give the same bits.

use std::ops::Range;

use symcoll_core::steps::Area::{Input, Output};
use symcoll_core::steps::{Area, Combine, Place, SLOTS, Steps};
use symcoll_core::{Algorithm, Halted};

use super::deal::Lanes;
use super::pipeline::{self, Slot};
use super::{direct, only, others, when};
use crate::Outcome;
use crate::blocks::{piece, share_length};
use crate::select::Plan;

/// A reduction of `bytes` from every rank, whose result goes to `receivers`.
pub struct Fold {
    /// [`Combine::Reduce`], or [`Combine::Prefix`] if each rank gets its own running result.
    pub how: Combine,
    pub receivers: Range<usize>,
    pub bytes: usize,
}

/// Rounds from a two-shot tile's filling to its reduction, and from there to its collection.
const TO_REDUCE: usize = 1;
const TO_COLLECT: usize = 3;

impl Fold {
    #[inline(always)]
    pub fn run(self, steps: &mut impl Steps, plan: Plan) -> Outcome {
        let (me, size) = (steps.rank(), steps.size());
        let in_output = plan.in_output && self.receivers.len() == size;
        let is_direct = match in_output {
            true => direct::open_after(steps, plan, &[Output], |steps| {
                let own = self.share(me, size);
                for part in [0..own.start, own.end..self.bytes] {
                    steps.copy(Input.at(me, part.start), Output.at(me, part.start), part.len());
                }
            })?,
            false => direct::open(steps, plan, &[Input, Output])?,
        };
        if is_direct {
            self.direct(steps, if in_output { Output } else { Input })
        } else if plan.two_shot {
            self.two_shot(steps, plan)
        } else {
            self.one_shot(steps, plan.tile)
        }
    }

    #[inline(always)]
    fn share(&self, rank: usize, size: usize) -> Range<usize> {
        piece(0..self.bytes, share_length(self.bytes, size), rank)
    }

    /// Each rank reduces its share from all the inputs, and writes it to all the outputs.
    ///
    /// Peers' inputs are in `area`. If they have been copied to the outputs, the result goes to lines
    /// that this core has just fetched, and the inputs' own lines never leave their owners.
    #[inline(always)]
    fn direct(self, steps: &mut impl Steps, area: Area) -> Outcome {
        let (me, size) = (steps.rank(), steps.size());
        let share = self.share(me, size);
        let inputs = inputs(0..size, me, share.start, |rank| area.at(rank, share.start));
        let outputs = self.receivers.map(|rank| Output.at(rank, share.start));
        steps.combine(self.how, inputs, outputs, share.len());
        direct::close(steps, 0..size)
    }

    /// Every rank stages all its input, and each receiver reduces all of it.
    #[inline(always)]
    fn one_shot<S: Steps>(self, steps: &mut S, tile_bytes: usize) -> Outcome {
        let (me, size) = (steps.rank(), steps.size());
        let (senders, readers) = match self.how {
            Combine::Prefix => (0..me + 1, me + 1..size),
            _ => (when(self.receivers.contains(&me), 0..size), self.receivers),
        };
        pipeline::run(
            steps,
            (pipeline::tiles(self.bytes, tile_bytes), tile_bytes),
            readers,
            #[inline(always)]
            |steps, slot| {
                let part = piece(0..self.bytes, tile_bytes, slot.tile);
                steps.copy(Input.at(me, part.start), slot.at(me, 0), part.len());
            },
            #[inline(always)]
            |steps, slot| {
                if !senders.is_empty() {
                    let part = piece(0..self.bytes, tile_bytes, slot.tile);
                    steps.wait(senders.clone(), slot.filled())?;
                    let inputs = inputs(senders.clone(), me, part.start, |rank| slot.at(rank, 0));
                    steps.combine(Combine::Reduce, inputs, [Output.at(me, part.start)], part.len());
                }
                Ok(())
            },
        )
    }

    /// Every rank stages the shares of each tile that others own. An owner reduces its share, and
    /// writes the result over its successor's contribution, whose cache lines it has just fetched.
    /// Receivers collect it from there. Work per rank does not grow with the team.
    ///
    /// The signal of round `t` says that tiles are filled up to `t`, reduced up to `t - 2`, and
    /// collected up to `t - 4`. So a slot is free again, with no further wait, after six rounds.
    fn two_shot(self, steps: &mut impl Steps, plan: Plan) -> Outcome {
        const _: () = assert!(TO_COLLECT + 3 <= SLOTS);
        let size = steps.size();
        let lanes = Lanes::new(plan, share_length(self.bytes, size));
        let tile_bytes = lanes.length * size;
        let tiles = pipeline::tiles(self.bytes, tile_bytes);
        for round in 0..tiles + TO_COLLECT {
            let tile = |lag: usize| {
                let index = round.checked_sub(lag).filter(|&index| index < tiles)?;
                let whole = piece(0..self.bytes, tile_bytes, index);
                let share = share_length(whole.len(), size);
                Some(Tile { slot: Slot::new(index, index, plan.tile), lanes, whole, share })
            };
            if let Some(tile) = tile(0) {
                tile.slot.claim(steps, 0..size)?;
                tile.fill(steps);
            }
            if tile(0).or(tile(TO_REDUCE + 1)).is_some() {
                steps.signal(pipeline::round(round));
            }
            if let Some(tile) = tile(TO_REDUCE) {
                self.reduce(steps, &tile)?;
            }
            if let Some(tile) = tile(TO_COLLECT).filter(|_| self.receivers.contains(&steps.rank()))
            {
                self.collect(steps, &tile)?;
            }
        }
        Ok(Algorithm::TwoShot)
    }

    fn reduce(&self, steps: &mut impl Steps, tile: &Tile) -> Result<(), Halted> {
        let (me, size) = (steps.rank(), steps.size());
        let share = tile.share(me);
        steps.wait(0..size, tile.slot.filled())?;
        let inputs = inputs(0..size, me, share.start, |rank| tile.staged(rank, me));
        let output = Output.at(me, share.start);
        if self.how == Combine::Prefix {
            let home = |rank| if rank == me { output } else { tile.staged(rank, me) };
            steps.combine(self.how, inputs, (0..size).map(home), share.len());
        } else {
            let own = self.receivers.contains(&me).then_some(output);
            let others = (self.receivers != only(me)).then(|| tile.staged(successor(me, size), me));
            steps.combine(self.how, inputs, own.into_iter().chain(others), share.len());
        }
        Ok(())
    }

    fn collect(&self, steps: &mut impl Steps, tile: &Tile) -> Result<(), Halted> {
        let (me, size) = (steps.rank(), steps.size());
        let reduced = pipeline::round(tile.slot.tile + TO_REDUCE + 1);
        steps.each_arrival(0..size, reduced, |steps, owner| {
            let holder = if self.how == Combine::Prefix { me } else { successor(owner, size) };
            let share = tile.share(owner);
            steps.copy(tile.staged(holder, owner), Output.at(me, share.start), share.len());
        })
    }
}

fn successor(rank: usize, size: usize) -> usize {
    if rank + 1 < size { rank + 1 } else { 0 }
}

/// One tile of a two-shot reduction, cut into one share for each rank.
struct Tile {
    slot: Slot,
    lanes: Lanes,
    whole: Range<usize>,
    share: usize,
}

impl Tile {
    /// The bytes of the buffer that `owner` reduces.
    fn share(&self, owner: usize) -> Range<usize> {
        piece(self.whole.clone(), self.share, owner)
    }

    /// Where `holder` stages the share of `owner`.
    fn staged(&self, holder: usize, owner: usize) -> Place {
        self.lanes.at(self.slot, holder, owner)
    }

    fn fill(&self, steps: &mut impl Steps) {
        let me = steps.rank();
        for owner in others(me, steps.size()) {
            let share = self.share(owner);
            steps.copy(Input.at(me, share.start), self.staged(me, owner), share.len());
        }
    }
}

/// The inputs of `ranks` in order: this rank's own at `offset`, and the others' where `staged`.
#[inline(always)]
pub fn inputs(
    ranks: Range<usize>,
    me: usize,
    offset: usize,
    staged: impl Fn(usize) -> Place,
) -> impl Iterator<Item = Place> {
    ranks.map(move |rank| if rank == me { Input.at(me, offset) } else { staged(rank) })
}
