//! `symcoll run`: starts this host's ranks, forwards signals to them, and ends them all if one fails.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::CpuSet;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use symcoll::limits::MAX_RANKS;
use symcoll::{JobId, Venue};
use symcoll_runtime::bootstrap::LocalityProbe;
use symcoll_runtime::host::cores;

use crate::child;
use crate::common::{Outcome, ranks};

/// After a rank fails, the others get this long to report it before SIGTERM, and as long again
/// before SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args, Default)]
pub struct Arguments {
    /// The number of ranks on this host
    #[arg(short = 'n', long, value_parser = ranks)]
    pub ranks: usize,
    /// The number of hosts, each of which runs this command
    #[arg(long, value_parser = ranks, requires_all = ["node_rank", "rendezvous"])]
    pub nodes: Option<usize>,
    /// This host's number, from 0
    #[arg(long, requires = "nodes")]
    pub node_rank: Option<usize>,
    /// Where the ranks meet: an address of host 0
    #[arg(long, value_name = "HOST:PORT", requires = "nodes")]
    pub rendezvous: Option<String>,
    /// Leave the ranks free to run on any core
    #[arg(long)]
    pub no_bind: bool,
    /// Let the others run on when a rank fails, as a program that shrinks its team needs
    #[arg(long)]
    pub keep_going: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// The ranks that are still running. Dropping it kills them.
struct Running(Vec<(usize, Child)>);

impl Running {
    fn signal(&self, signal: Signal) {
        for (_, child) in &self.0 {
            // It cannot fail: a child keeps its pid until it is reaped.
            let _ = kill(Pid::from_raw(child.id() as i32), signal);
        }
    }

    /// Removes the ranks that have ended, and returns each with its pid and status. Those that a
    /// signal killed come first, as they more likely caused the other failures.
    fn reap(&mut self) -> Vec<(usize, u32, ExitStatus)> {
        let mut ended = Vec::new();
        self.0.retain_mut(|(rank, child)| {
            let status = child.try_wait().ok().flatten();
            ended.extend(status.map(|status| (*rank, child.id(), status)));
            status.is_none()
        });
        ended.sort_by_key(|(_, _, status)| status.signal().is_none());
        ended
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(SIGKILL);
        self.0.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }
}

/// Returns the status of the first rank to fail.
pub fn main(arguments: &Arguments) -> Outcome {
    let watched = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
    child::expect_exits()?;
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let job = job_id(arguments)?;
    let mut running = start(arguments, &job)?;

    let (mut first_failure, mut exit_markers) = (None, Vec::new());
    let mut escalation = [(GRACE, SIGTERM), (2 * GRACE, SIGKILL)].into_iter().peekable();
    while !running.0.is_empty() {
        // If the poll is interrupted, the checks below merely run early.
        let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], 100u8);
        while let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            // A terminal sends Ctrl-C and its like to the whole process group, ranks included.
            let is_typed = received.ssi_code == nix::libc::SI_KERNEL && signal != SIGHUP;
            if signal != SIGCHLD && !is_typed {
                running.signal(signal);
            }
        }
        for (rank, pid, status) in running.reap() {
            exit_markers.extend(LocalityProbe::exit_marker(&job, rank));
            if !status.success() {
                eprintln!("symcoll: rank {rank} (pid {pid}) failed with {status}");
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                first_failure.get_or_insert((code.unwrap_or(1) as u8, Instant::now()));
            }
        }
        if let Some((_, failed)) = first_failure.filter(|_| !arguments.keep_going)
            && let Some((_, signal)) = escalation.next_if(|(after, _)| failed.elapsed() > *after)
        {
            running.signal(signal);
        }
    }
    Ok(first_failure.map_or(0, |(code, _)| code))
}

/// On one host the id is random. Launchers on several hosts never talk to each other, so each derives
/// the same id from the user's secret and the rendezvous port.
fn job_id(
    &Arguments { ranks, nodes, node_rank, ref rendezvous, .. }: &Arguments,
) -> Outcome<JobId> {
    let Some(((nodes, node_rank), venue)) = nodes.zip(node_rank).zip(rendezvous.as_ref()) else {
        return Ok(JobId::random()?);
    };
    if node_rank >= nodes || nodes * ranks > MAX_RANKS {
        Err(format!("--node-rank must be below --nodes, and a job has up to {MAX_RANKS} ranks"))?;
    }
    let port = venue.parse::<Venue>()?.port.ok_or("--rendezvous needs a port: HOST:PORT")?;
    Ok(JobId::with_secret(&format!("symcoll run {port}"))?)
}

/// Starts the ranks. If there are enough cores, each is bound to an equal share of adjacent ones.
fn start(arguments: &Arguments, job: &JobId) -> Outcome<Running> {
    let Arguments { ranks, command: words, .. } = arguments;
    let cores = if arguments.no_bind { Vec::new() } else { cores::by_neighbourhood() };
    let first = arguments.node_rank.unwrap_or(0) * ranks;
    let size = arguments.nodes.unwrap_or(1) * ranks;
    let mut running = Running(Vec::new());
    for rank in 0..*ranks {
        let own = &cores[cores.len() * rank / ranks..cores.len() * (rank + 1) / ranks];
        let mut mask = CpuSet::new();
        own.iter().try_for_each(|&core| mask.set(core))?;

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("SYMCOLL_JOB", job.as_str()).env("SYMCOLL_SIZE", size.to_string());
        command.env("SYMCOLL_RANK", (first + rank).to_string());
        match &arguments.rendezvous {
            Some(venue) => command.env("SYMCOLL_RENDEZVOUS", venue),
            // An enclosing job's rendezvous address does not apply to this one.
            None => command.env_remove("SYMCOLL_RENDEZVOUS"),
        };
        child::prepare(&mut command, (cores.len() >= *ranks).then_some(mask));
        let failed = |error| format!("cannot start {}: {error}", words[0].display());
        running.0.push((first + rank, command.spawn().map_err(failed)?));
    }
    Ok(running)
}
