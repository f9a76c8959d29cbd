//! Times and verifies the one-sided calls, between the first rank and the last. They are always
//! timed back to back, and a put_signal is half of a round trip.

use symcoll::{Cmp, Result, Signal, Signals, Team, Window};

use super::arguments::{Mode, Operation};
use super::collective::private;
use super::pattern::Pattern;
use super::report::Measurement;
use super::timing::{self, Workload};
use super::{Arguments, Case};

/// The words of `Workspace::words`, a cache line or more apart.
const ARRIVED: usize = 0;
const COUNTER: usize = 16;

pub fn is_primitive(operation: Operation) -> bool {
    use Operation::*;
    matches!(operation, Put | Get | PutSignal | FetchAdd | Barrier)
}

pub struct Workspace {
    window: Window<u8>,
    words: Signals,
    local: Vec<u8>,
    /// Round trips and additions so far.
    rounds: u64,
    added: u64,
}

struct Trial<'a> {
    world: &'a Team,
    space: &'a mut Workspace,
    case: Case,
    bytes: usize,
    /// What the latest fetch_add returned, less what it should have.
    drift: u64,
}

impl Workspace {
    pub fn new(world: &Team, bytes: usize) -> Result<Self> {
        let (window, words) = (world.window(bytes)?, world.signals(COUNTER + 1)?);
        Ok(Self { window, words, local: private(bytes)?, rounds: 0, added: 0 })
    }

    pub fn measure(
        &mut self,
        world: &Team,
        arguments: &Arguments,
        case: Case,
    ) -> Result<Measurement> {
        let bytes = case.bytes / case.dtype.size() * case.dtype.size();
        let mut trial = Trial { world, space: self, case, bytes, drift: 0 };
        let legs =
            if case.operation == Operation::PutSignal && world.size() > 1 { 2.0 } else { 1.0 };
        let time_us = timing::measure(world, arguments, Mode::Loop, &mut trial)? / legs;
        let wrong = timing::verify(world, arguments, |_| trial.count_wrong())?;
        Ok(Measurement { in_place: false, bytes, time_us, wrong })
    }
}

impl Trial<'_> {
    fn count_wrong(&mut self) -> Result<usize> {
        let (world, dtype, bytes) = (self.world, self.case.dtype, self.bytes);
        let (rank, last) = (world.rank(), world.size() - 1);
        Pattern::input(dtype, rank).write(&mut self.space.local[..bytes]);
        self.space.window.write(0, &self.space.local[..bytes])?;
        if self.case.operation == Operation::Barrier {
            // After a barrier, rank 0 must hold an addition from every rank.
            let before = world.atomic(self.space.words.at(ARRIVED + 1), 0).fetch_add(1)?;
            world.barrier()?;
            let after = world.atomic(self.space.words.at(ARRIVED + 1), 0).load()?;
            return Ok((after < (before + 1).next_multiple_of(world.size() as u64)).into());
        }
        world.barrier()?;
        self.call()?;
        world.barrier()?;
        let sender = match self.case.operation {
            Operation::FetchAdd => return Ok((self.drift != 0).into()),
            Operation::Get if rank == 0 => {
                return Ok(Pattern::input(dtype, last).count_wrong(&self.space.local[..bytes], 0));
            }
            Operation::Put | Operation::PutSignal if rank == last => 0,
            Operation::PutSignal if rank == 0 => last,
            _ => rank,
        };
        self.space.window.read(0, &mut self.space.local[..bytes])?;
        Ok(Pattern::input(dtype, sender).count_wrong(&self.space.local[..bytes], 0))
    }
}

impl Workload for Trial<'_> {
    #[inline]
    fn call(&mut self) -> Result<()> {
        let Workspace { window, words, local, rounds, added } = &mut *self.space;
        let (world, local) = (self.world, &mut local[..self.bytes]);
        let (rank, last) = (world.rank(), world.size() - 1);
        match self.case.operation {
            Operation::Barrier => world.barrier(),
            Operation::PutSignal if rank == 0 || rank == last => {
                *rounds += 1;
                let serve = || {
                    world.put_signal(
                        window,
                        0,
                        local,
                        words.at(ARRIVED),
                        Signal::Set(*rounds),
                        last - rank,
                    )
                };
                let receive = || words.wait_until(ARRIVED, Cmp::Ge, *rounds).map(drop);
                if rank == 0 {
                    serve().and_then(|()| receive())
                } else {
                    receive().and_then(|()| serve())
                }
            }
            Operation::Put if rank == 0 => {
                world.put(window, 0, local, last).and_then(|()| world.quiet())
            }
            Operation::Get if rank == 0 => world.get(local, window, 0, last),
            Operation::FetchAdd if rank == 0 => {
                self.drift =
                    world.atomic(words.at(COUNTER), last).fetch_add(1)?.wrapping_sub(*added);
                *added += 1;
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
