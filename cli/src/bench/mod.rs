//! `symcoll bench`: latency and bandwidth through the public API, with every result verified.

mod arguments;
mod collective;
mod device;
mod geometry;
mod pattern;
mod plot;
mod primitive;
mod report;
mod timing;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use symcoll::{Launcher, Settings, Team};

pub use self::arguments::Arguments;
use self::arguments::{Backend, Case};
use self::collective::{CollectiveTrial, allocate};
use self::report::Report;
use self::timing::{Measurement, measure};
use crate::common::Outcome;
use crate::run;

/// The number of streams that NVIDIA's driver runs side by side. It reads this when it is loaded.
const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// Runs one rank if a launcher started this process. Otherwise it starts all ranks itself, with
/// `command`, which is the command line of this same benchmark.
pub fn main(arguments: &Arguments, command: &[OsString]) -> Outcome {
    let (lines, settings) = (arguments.lines()?, Settings::from_env()?);
    if Launcher::detect().is_some() {
        return run_rank(symcoll::init()?, arguments, &lines);
    }
    let ranks = arguments.ranks.unwrap_or(2);
    check_root(arguments, ranks)?;
    report::check_plot(arguments)?;
    if matches!(arguments.backend, Backend::Cpu | Backend::Acl) {
        return run::main(&run::Arguments { ranks, command: command.into(), ..Default::default() });
    }
    if std::env::var_os(CONNECTIONS).is_none() {
        Err(Command::new(&command[0]).args(&command[1..]).env(CONNECTIONS, "32").exec())?;
    }
    // The ranks are threads, because processes that share a GPU are time-sliced on it.
    let rank = |world| Ok(run_rank(world, arguments, &lines).map_err(|error| error.to_string()));
    Ok(symcoll::run_threads(ranks, settings, rank)?.into_iter().sum::<Result<u8, _>>()?)
}

fn check_root(arguments: &Arguments, ranks: usize) -> Result<(), String> {
    let stray = arguments.root.filter(|&root| root >= ranks);
    stray.map_or(Ok(()), |root| Err(format!("-r {root}: there is no such rank among {ranks}")))
}

/// Runs one rank of the benchmark. Rank 0 fails if any rank had a wrong result.
fn run_rank(world: Team, arguments: &Arguments, lines: &[Vec<Case>]) -> Outcome {
    check_root(arguments, world.size())?;
    if let Some(ranks) = arguments.ranks.filter(|&ranks| ranks != world.size()) {
        Err(format!("--ranks is {ranks}, but the launcher started {}", world.size()))?;
    }
    let wrong = sweep(&world, arguments, lines)?;
    world.close()?;
    if wrong > 0 { Err(format!("{wrong} elements were wrong").into()) } else { Ok(0) }
}

/// Measures every case, in buffers that are allocated once. Rank 0 prints the report, and returns how
/// many elements were wrong.
fn sweep(world: &Team, arguments: &Arguments, lines: &[Vec<Case>]) -> Outcome<u64> {
    let measure_all = |measure: &mut dyn FnMut(Case) -> symcoll::Result<Measurement>| {
        let start = || Report::start(arguments, lines[0][0].mode, world.size(), lines.len() as u64);
        let mut report = (world.rank() == 0).then(start).transpose()?;
        for line in lines {
            let forms = line.iter().map(|&case| measure(case)).collect::<Result<Vec<_>, _>>()?;
            report.iter_mut().try_for_each(|report| report.add(&forms))?;
        }
        report.map_or(Ok(0), Report::finish)
    };
    let [collectives, primitives] = [false, true].map(|is_primitive| {
        let cases = lines.iter().filter(|line| line[0].operation.is_primitive() == is_primitive);
        cases.map(|line| line[0].bytes).max().unwrap_or(0)
    });
    let Arguments { backend, memory, .. } = *arguments;
    if backend != Backend::Cpu {
        let bytes = collectives.max(primitives);
        let device = device::Workspace::new(world, backend.to_string().parse()?, memory, bytes)?;
        return measure_all(&mut |case| {
            measure(world, arguments, case, device.trial(world, case)?)
        });
    }
    let mut buffers =
        [allocate(world, memory, collectives)?, allocate(world, memory, collectives)?];
    let mut windows = primitive::Workspace::new(world, primitives)?;
    measure_all(&mut |case| match case.operation.is_primitive() {
        true => windows.measure(world, arguments, case),
        false => measure(world, arguments, case, CollectiveTrial::new(world, case, &mut buffers)?),
    })
}
