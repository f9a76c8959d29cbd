//! Times and verifies the barrier, and the one-sided calls from the first rank to the last, on the
//! CPU. Whatever the mode, the calls run back to back. A put_signal is half of a round trip.

use std::time::{Duration, Instant};

use symcoll::{Cmp, Result, Signal, Signals, Team, Window};

use super::arguments::Operation::{Barrier, FetchAdd, Get, Put, PutSignal};
use super::arguments::{Arguments, Case};
use super::pattern::Pattern;
use super::timing::{self, Measurement, Trial};

/// Indices into `Workspace::words`. The two that are timed are in different cache lines.
const ARRIVED: usize = 0;
const IN_BARRIER: usize = 1;
const COUNTER: usize = 16;

/// What all cases use on one rank.
pub struct Workspace {
    window: Window<u8>,
    words: Signals,
    local: Vec<u8>,
    /// The put_signal round trips so far.
    rounds: u64,
    /// The fetch_adds so far.
    added: u64,
}

struct PrimitiveTrial<'a> {
    world: &'a Team,
    space: &'a mut Workspace,
    case: Case,
    bytes: usize,
    /// Whether the latest fetch_add returned a wrong value.
    has_miscounted: bool,
}

impl Workspace {
    pub fn new(world: &Team, bytes: usize) -> Result<Self> {
        let (window, words) = (world.window(bytes)?, world.signals(COUNTER + 1)?);
        Ok(Self { window, words, local: symcoll_core::zeroed(bytes)?, rounds: 0, added: 0 })
    }

    pub fn measure(&mut self, world: &Team, flags: &Arguments, case: Case) -> Result<Measurement> {
        let bytes = case.used_bytes(world.size());
        let trial = PrimitiveTrial { world, space: self, case, bytes, has_miscounted: false };
        let measured = timing::measure(world, flags, case, trial)?;
        let legs = if case.operation == PutSignal && world.size() > 1 { 2.0 } else { 1.0 };
        Ok(Measurement { time_us: measured.time_us / legs, ..measured })
    }
}

impl PrimitiveTrial<'_> {
    #[inline]
    fn call(&mut self) -> Result<()> {
        let Workspace { window, words, local, rounds, added } = &mut *self.space;
        let (world, local) = (self.world, &mut local[..self.bytes]);
        let (rank, last) = (world.rank(), world.size() - 1);
        match self.case.operation {
            Barrier => world.barrier(),
            PutSignal if rank == 0 || rank == last => {
                *rounds += 1;
                let (word, signal) = (words.at(ARRIVED), Signal::Set(*rounds));
                let put = || world.put_signal(window, 0, local, word, signal, last - rank);
                let wait = || words.wait_until(ARRIVED, Cmp::Ge, *rounds).map(drop);
                if rank == 0 { put().and_then(|()| wait()) } else { wait().and_then(|()| put()) }
            }
            Put if rank == 0 => world.put(window, 0, local, last).and_then(|()| world.quiet()),
            Get if rank == 0 => world.get(local, window, 0, last),
            FetchAdd if rank == 0 => {
                self.has_miscounted = world.atomic(words.at(COUNTER), last).fetch_add(1)? != *added;
                *added += 1;
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

impl Trial for PrimitiveTrial<'_> {
    fn run(&mut self, calls: usize) -> Result<Duration> {
        self.world.barrier()?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| self.call()).map(|()| started.elapsed())
    }

    fn count_wrong(&mut self, _turn: usize) -> Result<usize> {
        let Self { world, case: Case { operation, dtype, .. }, bytes, .. } = *self;
        let (rank, last) = (world.rank(), world.size() - 1);
        Pattern::input(dtype, rank).write(&mut self.space.local[..bytes]);
        self.space.window.write(0, &self.space.local[..bytes])?;
        if operation == Barrier {
            // Each rank adds 1 at rank 0 before the barrier, so all additions must show after it.
            let entered = world.atomic(self.space.words.at(IN_BARRIER), 0);
            let expected = (entered.fetch_add(1)? + 1).next_multiple_of(world.size() as u64);
            world.barrier()?;
            return Ok((entered.load()? < expected).into());
        }
        world.barrier().and_then(|()| self.call()).and_then(|()| world.barrier())?;
        // The rank whose input this rank must now hold.
        let source = match operation {
            FetchAdd => return Ok(self.has_miscounted.into()),
            Put | PutSignal if rank == last => 0,
            Get | PutSignal if rank == 0 => last,
            _ => rank,
        };
        if operation != Get || rank != 0 {
            self.space.window.read(0, &mut self.space.local[..bytes])?;
        }
        Ok(Pattern::input(dtype, source).count_wrong(&self.space.local[..bytes], 0))
    }
}
