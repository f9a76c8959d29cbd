//! Timing for the examples that compare a collective with its one-sided version.

use std::time::Instant;

use symcoll::{Op, Result, Team};

const ROUNDS: usize = 21;

/// Runs `round` repeatedly, checks each result, and prints the slowest rank's median time.
pub fn time(
    team: &Team,
    name: &str,
    expected: &[f32],
    mut round: impl FnMut(u64, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let (mut result, mut times) = (vec![0.0; expected.len()], [0.0; ROUNDS]);
    for (number, time) in (1..).zip(&mut times) {
        result.fill(f32::NAN);
        team.barrier()?;
        let started = Instant::now();
        round(number, &mut result)?;
        *time = started.elapsed().as_secs_f64() * 1e6;
        assert!(result == expected, "{name} gave a wrong result");
    }
    team.allreduce_in_place(&mut times, Op::Max)?;
    times.sort_by(f64::total_cmp);
    if team.rank() == 0 {
        println!("{name:>12}: {:8.1} us, and right", times[ROUNDS / 2]);
    }
    Ok(())
}
