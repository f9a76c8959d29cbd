//! The unsafe system calls that `symcoll run` needs to start ranks.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, getpid, getppid};

/// Makes `command` run on `cores` with no signal blocked, and be killed if the launcher dies.
pub fn prepare(command: &mut Command, cores: Option<CpuSet>) {
    let launcher = getpid();
    let prepare = move || {
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(Signal::SIGKILL)?;
        // The launcher may have died before the line above.
        if getppid() != launcher {
            return Err(nix::Error::ESRCH.into());
        }
        Ok(cores.map_or(Ok(()), |cores| sched_setaffinity(Pid::from_raw(0), &cores))?)
    };
    // SAFETY: the closure makes only system calls, which is allowed after a fork.
    unsafe { command.pre_exec(prepare) };
}

/// Restores SIGCHLD's default action. If it was inherited as ignored, the kernel discards exit statuses.
pub fn expect_exits() -> nix::Result<()> {
    // SAFETY: the default action is no handler.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}
