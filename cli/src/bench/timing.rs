//! How a call is timed: the slowest rank's median of 15 samples of about 4 ms each.

use std::time::{Duration, Instant};

use symcoll::{Op, Result, Team};

use super::Arguments;
use super::arguments::Mode;

const SAMPLES: usize = 15;
const SAMPLE_US: f64 = 4000.0;

/// Something to time. `turn` counts the calls of a sample.
pub trait Workload {
    /// Chooses the root.
    fn begin(&mut self, _turn: usize) {}

    /// Writes the input.
    fn produce(&mut self, _turn: usize) {}

    fn call(&mut self) -> Result<()>;

    /// Reads the output.
    fn consume(&mut self) {}
}

/// Microseconds for one call.
pub fn measure(
    world: &Team,
    arguments: &Arguments,
    mode: Mode,
    work: &mut impl Workload,
) -> Result<f64> {
    summarise(world, arguments, |calls| sample(world, mode, work, calls))
}

/// Microseconds for one call, given a way to take the mean of some calls.
pub fn summarise(
    world: &Team,
    arguments: &Arguments,
    mut sample: impl FnMut(usize) -> Result<f64>,
) -> Result<f64> {
    let ranks = world.size();
    sample(arguments.warmup_iters.map_or(ranks, |calls| calls as usize))?;
    if let Some(calls) = arguments.iters {
        return slowest(world, sample(calls as usize)?);
    }
    // Whole rounds of calls, so that every rank is the root equally often.
    let estimate = slowest(world, sample(ranks)?)?;
    let calls = ranks * (1 + (SAMPLE_US / (estimate + 0.2) / ranks as f64) as usize);
    let mut times = (0..SAMPLES).map(|_| sample(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    slowest(world, times[SAMPLES / 2])
}

fn sample(world: &Team, mode: Mode, work: &mut impl Workload, calls: usize) -> Result<f64> {
    world.barrier()?;
    let (started, mut spent) = (Instant::now(), Duration::ZERO);
    for turn in 0..calls {
        work.begin(turn);
        if mode != Mode::Loop {
            work.produce(turn);
        }
        if mode == Mode::Fresh {
            world.barrier()?;
            let called = Instant::now();
            work.call()?;
            spent += called.elapsed();
        } else {
            work.call()?;
        }
        if mode != Mode::Loop {
            work.consume();
        }
    }
    let total = if mode == Mode::Fresh { spent } else { started.elapsed() };
    Ok(total.as_secs_f64() * 1e6 / calls.max(1) as f64)
}

fn slowest(world: &Team, microseconds: f64) -> Result<f64> {
    let mut time = [microseconds];
    world.allreduce_in_place(&mut time, Op::Max).map(|()| time[0])
}

/// Runs `count_wrong` as often as asked, and adds up its answers over all ranks.
pub fn verify(
    world: &Team,
    arguments: &Arguments,
    count_wrong: impl FnMut(usize) -> Result<usize>,
) -> Result<Option<u64>> {
    let mut wrong = [(0..arguments.check as usize).map(count_wrong).sum::<Result<usize>>()? as u64];
    world.allreduce_in_place(&mut wrong, Op::Sum)?;
    Ok((arguments.check > 0).then_some(wrong[0]))
}
