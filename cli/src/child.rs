//! The system calls that prepare for a rank's process.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, getpid, getppid};

/// Has `command` run on `cores`, with no signal blocked, and die if this process does.
pub fn prepare(command: &mut Command, cores: Option<CpuSet>) {
    let launcher = getpid();
    let prepare = move || {
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != launcher {
            return Err(nix::Error::ESRCH.into());
        }
        Ok(cores.map_or(Ok(()), |cores| sched_setaffinity(Pid::from_raw(0), &cores))?)
    };
    // SAFETY: the closure makes only system calls, which is allowed after a fork.
    unsafe { command.pre_exec(prepare) };
}

/// Undoes an inherited wish to ignore SIGCHLD, under which the kernel would discard exit statuses.
pub fn expect_exits() -> nix::Result<()> {
    // SAFETY: the default action is no handler.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}
