//! Carries on after a rank dies: `symcoll run -n 4 --keep-going -- target/release/examples/survive`.
//!
//! The last rank aborts halfway. The others get an error that names it, shrink the team, and finish.

use symcoll::{Cause, Op, Result};

const STEPS: u64 = 10;

fn main() -> Result<()> {
    let mut team = symcoll::init()?;
    let is_doomed = team.rank() > 0 && team.rank() == team.size() - 1;
    let mut step = 0;
    while step < STEPS {
        if is_doomed && step == STEPS / 2 {
            std::process::abort();
        }
        let mut workers = [1u32];
        match team.allreduce_in_place(&mut workers, Op::Sum) {
            Ok(()) => {
                assert_eq!(workers[0] as usize, team.size());
                step += 1;
            }
            Err(error) if matches!(error.cause(), Some(Cause::Died { .. })) => {
                eprintln!("{error}");
                team = team.shrink()?;
                // A call can succeed on one rank and fail on another, so agree where to resume.
                let mut resume = [step];
                team.allreduce_in_place(&mut resume, Op::Min)?;
                step = resume[0];
            }
            Err(error) => return Err(error),
        }
    }
    println!("{team:?} finished {STEPS} steps");
    team.close()
}
