//! `symcoll run`: starts ranks, and watches over them.

use std::error::Error;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::CpuSet;
use nix::sys::signal::Signal::{
    self, SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use symcoll::limits::MAX_RANKS;
use symcoll::{JobId, Venue};
use symcoll_runtime::bootstrap::LocalityProbe;
use symcoll_runtime::host::cores;

use crate::{Outcome, child};

/// After a failure the others get this long to report it, and as long again to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args, Default)]
pub struct Arguments {
    /// The number of ranks on this host
    #[arg(short = 'n', long, value_parser = crate::ranks)]
    pub ranks: usize,
    /// The number of hosts, each of which runs this command
    #[arg(long, value_parser = crate::ranks, requires_all = ["node_rank", "rendezvous"])]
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

    /// The ranks that have ended, with those that were killed first: they are the likelier cause.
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

    let (mut first_failure, mut tombstones) = (None, Vec::new());
    let mut escalation = [(GRACE, SIGTERM), (2 * GRACE, SIGKILL)].into_iter().peekable();
    while !running.0.is_empty() {
        // An interrupted poll only brings the next look forward.
        let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], 100u8);
        while let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            // A terminal sends its keys' signals to the ranks itself.
            let is_typed = received.ssi_code == nix::libc::SI_KERNEL && signal != SIGHUP;
            if signal != SIGCHLD && !is_typed {
                running.signal(signal);
            }
        }
        for (rank, pid, status) in running.reap() {
            tombstones.extend(LocalityProbe::tombstone(&job, rank));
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

/// Hosts cannot pass each other a random id, so theirs follows from the user's secret.
fn job_id(
    &Arguments { ranks, nodes, node_rank, ref rendezvous, .. }: &Arguments,
) -> Result<JobId, Box<dyn Error>> {
    let Some(((nodes, node_rank), venue)) = nodes.zip(node_rank).zip(rendezvous.as_ref()) else {
        return Ok(JobId::random()?);
    };
    if node_rank >= nodes || nodes * ranks > MAX_RANKS {
        return Err(format!(
            "--node-rank must be below --nodes, and a job has up to {MAX_RANKS} ranks"
        )
        .into());
    }
    let port = venue.parse::<Venue>()?.port.ok_or("--rendezvous needs a port: HOST:PORT")?;
    Ok(JobId::with_secret(&format!("symcoll run {port}"))?)
}

fn start(arguments: &Arguments, job: &JobId) -> Result<Running, String> {
    let Arguments { ranks, command: words, .. } = arguments;
    let cores = if arguments.no_bind { Vec::new() } else { cores::by_neighbourhood() };
    let (first, size) =
        (arguments.node_rank.unwrap_or(0) * ranks, arguments.nodes.unwrap_or(1) * ranks);
    let mut running = Running(Vec::new());
    for rank in 0..*ranks {
        let own = &cores[cores.len() * rank / ranks..cores.len() * (rank + 1) / ranks];
        let mut mask = CpuSet::new();
        own.iter().try_for_each(|&core| mask.set(core)).map_err(|error| error.to_string())?;

        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.env("SYMCOLL_JOB", job.as_str());
        command
            .env("SYMCOLL_RANK", (first + rank).to_string())
            .env("SYMCOLL_SIZE", size.to_string());
        match &arguments.rendezvous {
            Some(venue) => command.env("SYMCOLL_RENDEZVOUS", venue),
            // That of a job around this one does not apply.
            None => command.env_remove("SYMCOLL_RENDEZVOUS"),
        };
        child::prepare(&mut command, (cores.len() >= *ranks).then_some(mask));
        let child = command
            .spawn()
            .map_err(|error| format!("cannot start {}: {error}", words[0].display()))?;
        running.0.push((first + rank, child));
    }
    Ok(running)
}
