//! `symcoll bench`: latency and bandwidth through the public API, with every result verified.

mod arguments;
mod collective;
mod pattern;
mod primitive;
mod report;
mod timing;

use std::ffi::OsString;

use symcoll::{DType, Launcher, Op, Settings, Team};

pub use self::arguments::Arguments;
use self::arguments::Operation;
use self::report::{Measurement, Report};
use crate::{Outcome, run};

/// One line of the report.
#[derive(Clone, Copy)]
struct Case {
    operation: Operation,
    dtype: DType,
    op: Option<Op>,
    /// The size asked for.
    bytes: usize,
    root: Option<usize>,
}

/// `command` runs this same benchmark.
pub fn main(arguments: &Arguments, command: &[OsString]) -> Outcome {
    let cases = cases(arguments)?;
    Settings::from_env()?;
    if Launcher::detect().is_none() {
        let ranks = arguments.ranks.unwrap_or(2);
        check_root(arguments, ranks)?;
        let (no_bind, keep_going, command) = (false, false, command.to_vec());
        return run::main(&run::Arguments { ranks, no_bind, keep_going, command });
    }
    let world = symcoll::init()?;
    check_root(arguments, world.size())?;
    if let Some(ranks) = arguments.ranks.filter(|&ranks| ranks != world.size()) {
        return Err(format!("--ranks is {ranks}, but the launcher started {}", world.size()).into());
    }
    let wrong = sweep(&world, arguments, &cases)?;
    let is_reporter = world.rank() == 0;
    world.close()?;
    if wrong > 0 && is_reporter {
        return Err(format!("{wrong} elements were wrong").into());
    }
    Ok(0)
}

fn check_root(arguments: &Arguments, ranks: usize) -> Result<(), String> {
    let stray = arguments.root.filter(|&root| root >= ranks);
    stray.map_or(Ok(()), |root| Err(format!("-r {root}: there is no such rank among {ranks}")))
}

fn cases(arguments: &Arguments) -> Result<Vec<Case>, String> {
    let mut cases = Vec::new();
    for &operation in &arguments.op {
        let sizes = match operation {
            Operation::Barrier => vec![0],
            Operation::FetchAdd => vec![8],
            _ => arguments.sizes()?,
        };
        let root = arguments.root.filter(|_| operation.has_root());
        for (dtype, op) in arguments.variants(operation)? {
            cases.extend(sizes.iter().map(|&bytes| Case { operation, dtype, op, bytes, root }));
        }
    }
    Ok(cases)
}

/// Measures and prints every case, and returns how many elements were wrong.
fn sweep(
    world: &Team,
    arguments: &Arguments,
    cases: &[Case],
) -> Result<u64, Box<dyn std::error::Error>> {
    let most = |is_primitive: bool| {
        let sized =
            cases.iter().filter(|case| primitive::is_primitive(case.operation) == is_primitive);
        sized.map(|case| case.bytes).max().unwrap_or(0)
    };
    let mut buffers = collective::Workspace::new(world, arguments.memory, most(false))?;
    let mut windows = primitive::Workspace::new(world, most(true))?;
    let mut report =
        (world.rank() == 0).then(|| Report::start(arguments, world.size())).transpose()?;
    let mut wrong = 0;
    for &case in cases {
        let forms: Vec<Measurement> = match primitive::is_primitive(case.operation) {
            true => vec![windows.measure(world, arguments, case)?],
            false => buffers.measure(world, arguments, case)?,
        };
        wrong += forms.iter().filter_map(|form| form.wrong).sum::<u64>();
        report.iter_mut().try_for_each(|report| report.add(case, &forms))?;
    }
    report.map(Report::finish).transpose()?;
    Ok(wrong)
}
