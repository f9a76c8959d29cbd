//! The `symcoll` command, as a library, so that the Python package can install it too.

#![deny(unsafe_code)]

mod bench;
mod check;
#[allow(unsafe_code)]
mod child;
mod common;
mod doctor;
mod run;

use std::ffi::OsString;

use clap::Parser;

/// Collective communication on symmetric memory
#[derive(Parser)]
#[command(name = "symcoll", version)]
enum Command {
    /// Start the ranks of a job on this host
    Run(run::Arguments),
    /// Measure latency and bandwidth, and verify the results
    Bench(bench::Arguments),
    /// Prove the algorithms free of deadlocks, races and wrong results
    Check(check::Arguments),
    /// Report on this machine and run a self-test, for a bug report
    Doctor,
}

/// Runs the command with `arguments`, and returns its exit status. `this` is the command line that
/// starts another copy of it, such as `python -m symcoll`.
pub fn main(this: &[OsString], arguments: Vec<OsString>) -> u8 {
    let named = std::iter::once("symcoll".into()).chain(arguments.iter().cloned());
    let outcome = match Command::try_parse_from(named) {
        Ok(Command::Run(run)) => run::main(&run),
        Ok(Command::Bench(bench)) => bench::main(&bench, &[this, &arguments].concat()),
        Ok(Command::Check(check)) => check::main(&check),
        Ok(Command::Doctor) => doctor::main(this),
        Err(usage) => usage.print().map(|()| usage.exit_code() as u8).map_err(Into::into),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("symcoll: {error}");
        1
    })
}
