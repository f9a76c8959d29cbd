//! Streams a message of any size through a fixed amount of staging.
//!
//! In round `t` a rank *fills* its slot with tile `t`, signals, and *drains* tile `t - 1` from its
//! peers' slots. The lag of one round means that ranks in step never wait. So the signal of round
//! `t` says "tiles up to `t` are filled, and tiles up to `t - 2` are drained".
//!
//! Tile 0 goes in the call's packet, which is free at once. A small message is therefore one copy
//! in, one signal and one copy out, and a sender need not wait for its receivers at all.

use std::ops::Range;

use symcoll_core::steps::{Area, POSTED, Place, SLOTS, Stage, Steps};
use symcoll_core::{Algorithm, Halted};

use crate::Outcome;

/// One round's staging, which is at the same place on every rank.
#[derive(Clone, Copy)]
pub struct Slot {
    /// The tile that it holds.
    pub tile: usize,
    area: Area,
    start: usize,
}

impl Slot {
    #[inline(always)]
    pub fn new(tile: usize, tile_bytes: usize) -> Self {
        match tile {
            0 => Self { tile, area: Area::Packet, start: 0 },
            _ => Self { tile, area: Area::Slots, start: tile % SLOTS * tile_bytes },
        }
    }

    #[inline(always)]
    pub fn at(self, rank: usize, offset: usize) -> Place {
        self.area.at(rank, self.start + offset)
    }

    /// The stage at which a rank has filled this slot.
    #[inline(always)]
    pub fn filled(self) -> Stage {
        round(self.tile)
    }

    /// Waits until this rank may fill the slot. Its `readers` are done with a tile once they have
    /// signalled the second round after it.
    #[inline(always)]
    pub fn claim(self, steps: &mut impl Steps, readers: Range<usize>) -> Result<(), Halted> {
        match self.tile {
            // Whoever has posted this call has finished reading for the ones before it.
            1 => steps.wait(0..steps.size(), POSTED),
            tile if tile > SLOTS => steps.wait(readers, round(tile - SLOTS + 2)),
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
    // The loop below does the same, but this compiles to a straight line.
    if tiles == 1 {
        let packet = Slot::new(0, tile_bytes);
        if !readers.is_empty() {
            fill(steps, packet);
        }
        steps.signal(packet.filled());
        return drain(steps, packet).map(|()| Algorithm::OneShot);
    }
    for tile in 0..=tiles {
        if tile < tiles {
            let slot = Slot::new(tile, tile_bytes);
            if !readers.is_empty() {
                slot.claim(steps, readers.clone())?;
                fill(steps, slot);
            }
            steps.signal(slot.filled());
        }
        if tile > 0 {
            drain(steps, Slot::new(tile - 1, tile_bytes))?;
        }
    }
    steps.leave_slots();
    Ok(Algorithm::OneShot)
}
