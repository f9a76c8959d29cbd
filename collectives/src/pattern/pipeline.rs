//! Streams a message of any size through a fixed amount of staging.
//!
//! In each round a rank *fills* a slot with one tile, signals, and *drains* the round before from its
//! peers' slots. The lag of one round means that ranks in step never wait. So the signal of round
//! `t` says "rounds up to `t` are filled, and rounds up to `t - 2` are drained".
//!
//! Round 0 has the call's packet, which is free at once. A small message is therefore one copy
//! in, one signal and one copy out, and a sender need not wait for its receivers at all. A longer
//! one has to wait for the slots anyway, and leaves round 0 empty, as slots are cheaper to write.

use std::ops::Range;

use symcoll_core::steps::{Area, POSTED, Place, SLOTS, Stage, Steps};
use symcoll_core::{Algorithm, Halted};

use crate::Outcome;

/// One round's staging, which is at the same place on every rank.
#[derive(Clone, Copy)]
pub struct Slot {
    /// The tile that it holds.
    pub tile: usize,
    round: usize,
    area: Area,
    start: usize,
}

impl Slot {
    #[inline(always)]
    pub fn new(round: usize, tile: usize, tile_bytes: usize) -> Self {
        match round {
            0 => Self { tile, round, area: Area::Packet, start: 0 },
            _ => Self { tile, round, area: Area::Slots, start: round % SLOTS * tile_bytes },
        }
    }

    #[inline(always)]
    pub fn at(self, rank: usize, offset: usize) -> Place {
        self.area.at(rank, self.start + offset)
    }

    /// The stage at which a rank has filled this slot.
    #[inline(always)]
    pub fn filled(self) -> Stage {
        round(self.round)
    }

    /// Waits until this rank may fill the slot. Its `readers` are done with a tile once they have
    /// signalled the second round after it.
    #[inline(always)]
    pub fn claim(self, steps: &mut impl Steps, readers: Range<usize>) -> Result<(), Halted> {
        match self.round {
            // Whoever has posted this call has finished reading for the ones before it.
            1 => steps.wait(0..steps.size(), POSTED),
            index if index > SLOTS => steps.wait(readers, round(index - SLOTS + 2)),
            _ => Ok(()),
        }
    }
}

/// The stage that a rank signals in a round.
#[inline(always)]
pub fn round(index: usize) -> Stage {
    POSTED + 1 + index as Stage
}

/// The number of tiles that hold `bytes`. An empty message has one, which carries the signature.
#[inline(always)]
pub fn tiles(bytes: usize, tile_bytes: usize) -> usize {
    if bytes <= tile_bytes { 1 } else { bytes.div_ceil(tile_bytes) }
}

/// Runs the rounds. A rank with no `readers` fills nothing, and `drain` does its own waiting.
#[inline(always)]
pub fn run<S: Steps>(
    steps: &mut S,
    (tiles, tile_bytes): (usize, usize),
    readers: Range<usize>,
    mut fill: impl FnMut(&mut S, Slot),
    mut drain: impl FnMut(&mut S, Slot) -> Result<(), Halted>,
) -> Outcome {
    if tiles == 1 {
        let packet = Slot::new(0, 0, tile_bytes);
        if !readers.is_empty() {
            fill(steps, packet);
        }
        steps.signal(packet.filled());
        return drain(steps, packet).map(|()| Algorithm::OneShot);
    }
    steps.signal(round(0));
    for tile in 0..=tiles {
        if tile < tiles {
            let slot = Slot::new(tile + 1, tile, tile_bytes);
            if !readers.is_empty() {
                slot.claim(steps, readers.clone())?;
                fill(steps, slot);
            }
            steps.signal(slot.filled());
        }
        if tile > 0 {
            drain(steps, Slot::new(tile, tile - 1, tile_bytes))?;
        }
    }
    steps.leave_slots();
    Ok(Algorithm::OneShot)
}
