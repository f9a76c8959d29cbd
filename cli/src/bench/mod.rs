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

use symcoll::{DType, Launcher, Op, Settings, Team};

pub use self::arguments::Arguments;
use self::arguments::{Backend, Mode, Operation};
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

/// NVIDIA's driver runs only this many streams side by side, and reads it as it starts.
const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// `command` runs this same benchmark.
pub fn main(arguments: &Arguments, command: &[OsString]) -> Outcome {
    let (cases, mode, settings) = (cases(arguments)?, arguments.mode()?, Settings::from_env()?);
    let rank = |world: Team| -> Result<(), String> {
        check_root(arguments, world.size())?;
        if let Some(ranks) = arguments.ranks.filter(|&ranks| ranks != world.size()) {
            return Err(format!("--ranks is {ranks}, but the launcher started {}", world.size()));
        }
        let wrong = sweep(&world, arguments, mode, &cases).map_err(|error| error.to_string())?;
        let is_reporter = world.rank() == 0;
        world.close().map_err(|error| error.to_string())?;
        if wrong > 0 && is_reporter { Err(format!("{wrong} elements were wrong")) } else { Ok(()) }
    };
    if Launcher::detect().is_some() {
        return Ok(rank(symcoll::init()?).map(|()| 0)?);
    }
    let ranks = arguments.ranks.unwrap_or(2);
    check_root(arguments, ranks)?;
    report::check_plot(arguments)?;
    match arguments.backend {
        Backend::Cpu | Backend::Acl => {
            run::main(&run::Arguments { ranks, command: command.to_vec(), ..Default::default() })
        }
        _ if std::env::var_os(CONNECTIONS).is_none() => {
            Err(Command::new(&command[0]).args(&command[1..]).env(CONNECTIONS, "32").exec().into())
        }
        // Processes that share a GPU take turns on it. Threads do not.
        _ => Ok(symcoll::run_threads(ranks, settings, |world| Ok(rank(world)))?
            .into_iter()
            .collect::<Result<(), _>>()
            .map(|()| 0)?),
    }
}

fn check_root(arguments: &Arguments, ranks: usize) -> Result<(), String> {
    let stray = arguments.root.filter(|&root| root >= ranks);
    stray.map_or(Ok(()), |root| Err(format!("-r {root}: there is no such rank among {ranks}")))
}

fn cases(arguments: &Arguments) -> Result<Vec<Case>, String> {
    let mut cases = Vec::new();
    for &operation in &arguments.op {
        if arguments.backend.device().is_some() && !device::supports(operation) {
            return Err(format!("--backend {} cannot time {operation}", arguments.backend));
        }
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
    mode: Mode,
    cases: &[Case],
) -> Result<u64, Box<dyn std::error::Error>> {
    let most = |is_primitive: bool| {
        let sized =
            cases.iter().filter(|case| primitive::is_primitive(case.operation) == is_primitive);
        sized.map(|case| case.bytes).max().unwrap_or(0)
    };
    let mut measure: Box<dyn FnMut(Case) -> symcoll::Result<Vec<Measurement>>> =
        match arguments.backend.device() {
            Some(backend) => {
                let device = device::Workspace::new(
                    world,
                    backend,
                    arguments.memory,
                    most(false).max(most(true)),
                )?;
                Box::new(move |case| device.measure(world, arguments, mode, case))
            }
            None => {
                let mut buffers = collective::Workspace::new(world, arguments.memory, most(false))?;
                let mut windows = primitive::Workspace::new(world, most(true))?;
                Box::new(move |case| match primitive::is_primitive(case.operation) {
                    true => Ok(vec![windows.measure(world, arguments, case)?]),
                    false => buffers.measure(world, arguments, case),
                })
            }
        };
    let mut report = (world.rank() == 0)
        .then(|| Report::start(arguments, mode, world.size(), cases.len()))
        .transpose()?;
    let mut wrong = 0;
    for &case in cases {
        let forms = measure(case)?;
        wrong += forms.iter().filter_map(|form| form.wrong).sum::<u64>();
        report.iter_mut().try_for_each(|report| report.add(case, &forms))?;
    }
    report.map(Report::finish).transpose()?;
    Ok(wrong)
}
