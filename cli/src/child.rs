//! What a rank's process does between fork and exec.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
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
