//! How a case is timed and verified. A *sample* is the mean time of a run of calls. The time of a
//! case is the slowest rank's median of 15 samples of about 4 ms each.

use std::time::Duration;

use symcoll::{Op, Result, Team};

use super::arguments::{Arguments, Case};

const SAMPLES: usize = 15;
const SAMPLE_US: f64 = 4000.0;

/// One rank's part in one case. A call's `turn` picks its root, if ranks take turns at that.
pub trait Trial {
    /// Makes `calls` calls, with turns from 0, and returns the time that counts in the case's mode.
    fn run(&mut self, calls: usize) -> Result<Duration>;

    /// Makes one call on known input, and returns how many elements of this rank's result are wrong.
    fn count_wrong(&mut self, turn: usize) -> Result<usize>;
}

/// The result of one case, which is the same on every rank.
pub struct Measurement {
    pub case: Case,
    pub time_us: f64,
    /// Wrong elements on all ranks, or `None` if verification is off.
    pub wrong: Option<u64>,
}

/// Times `trial`, and then verifies it.
pub fn measure(
    world: &Team,
    arguments: &Arguments,
    case: Case,
    mut trial: impl Trial,
) -> Result<Measurement> {
    let mut sample = |calls: usize| Ok(trial.run(calls)?.as_secs_f64() * 1e6 / calls.max(1) as f64);
    let slowest = |microseconds: Result<f64>| {
        let mut time = [microseconds?];
        world.allreduce_in_place(&mut time, Op::Max).map(|()| time[0])
    };
    let ranks = world.size();
    sample(arguments.warmup_iters.map_or(ranks, |calls| calls as usize))?;
    let time_us = if let Some(calls) = arguments.iters {
        slowest(sample(calls as usize))?
    } else {
        // The number of calls is a multiple of the ranks, so that each is the root equally often.
        let calls =
            ranks * (1 + (SAMPLE_US / (slowest(sample(ranks))? + 0.2) / ranks as f64) as usize);
        let mut times = (0..SAMPLES).map(|_| sample(calls)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        slowest(Ok(times[SAMPLES / 2]))?
    };
    let checks = (1..=arguments.check as usize).map(|turn| trial.count_wrong(turn));
    let mut wrong = [checks.sum::<Result<usize>>()? as u64];
    world.allreduce_in_place(&mut wrong, Op::Sum)?;
    Ok(Measurement { case, time_us, wrong: (arguments.check > 0).then_some(wrong[0]) })
}
